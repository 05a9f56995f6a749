//! The values of `$1`, `$name` and `?`.
//!
//! DataFusion gives placeholders their values after planning, which is too late for the arguments
//! of a table function, a version clause and the statements that we plan. So `bind` puts the values
//! into the syntax tree. The statement's text is never changed.

mod bind;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::common::{DFSchema, ParamValues, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, lit};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Value};
use datafusion::sql::sqlparser::tokenizer::Token;

pub(super) use bind::{bind, repeat_rows};

/// The distinct placeholders of a statement.
#[derive(Debug)]
pub(super) struct Placeholders {
    /// `$1` and so on, or names with their `$`.
    names: Vec<String>,
    /// The highest number, or `None` if they have names.
    count: Option<usize>,
}

impl Placeholders {
    /// Finds the placeholders among `tokens`, and spells each `?` there as `$1`, `$2` and so on.
    pub(super) fn number<'a>(tokens: impl Iterator<Item = &'a mut Token>) -> Result<Self> {
        let (mut names, mut marks) = (Vec::new(), 0);
        for token in tokens {
            let Token::Placeholder(name) = token else {
                continue;
            };
            if name == "?" {
                marks += 1;
                *name = format!("${marks}");
            } else if let Some(number) = name.strip_prefix('?') {
                *name = format!("${number}");
            }
            names.push(name.clone());
        }
        let numbers: Vec<_> = names.iter().filter_map(|name| number(name)).collect();
        if [marks, numbers.len()]
            .iter()
            .any(|n| ![0, names.len()].contains(n))
        {
            return plan_err!("write all the parameters of a statement in one way: ?, $1 or $name");
        }
        if numbers.contains(&0) {
            return plan_err!("parameters are numbered from $1");
        }
        let count = (numbers.len() == names.len()).then(|| numbers.into_iter().max().unwrap_or(0));
        names.sort();
        names.dedup();
        Ok(Self { names, count })
    }

    /// The value of each placeholder.
    fn values(&self, given: &ParamValues) -> Result<Vec<ScalarValue>> {
        match (given, self.count) {
            (ParamValues::List(values), Some(count)) if values.len() != count => {
                return plan_err!(
                    "the statement takes {count} parameters, and was given {}",
                    values.len()
                );
            }
            (ParamValues::List(values), None) if !values.is_empty() => {
                return plan_err!("the parameters have names, so give their values by name");
            }
            _ => {}
        }
        let value = |name: &String| {
            let found = match given {
                ParamValues::List(values) => number(name).and_then(|n| values.get(n - 1)),
                ParamValues::Map(values) => values.get(name.trim_start_matches('$')),
            };
            let found = found.ok_or_else(|| plan_datafusion_err!("parameter {name} has no value"));
            Ok(found?.value.clone())
        };
        self.names.iter().map(value).collect()
    }
}

/// Whether the statement has several sets of parameters, which make it larger than its text.
pub(super) fn repeats(state: &SessionState) -> bool {
    Parameters::of(state).is_some_and(|parameters| parameters.sets.len() > 1)
}

fn number(placeholder: &str) -> Option<usize> {
    placeholder.strip_prefix('$')?.parse().ok()
}

/// The values for one run of a statement. It is an extension of that statement's configuration.
#[derive(Debug)]
pub(super) struct Parameters {
    positions: HashMap<String, usize>,
    /// A value for each position. An `INSERT` may have many sets.
    sets: Vec<Vec<ScalarValue>>,
    /// Marks the expressions that stand for these values. No other statement has the same one,
    /// because calls of a table function that are written alike are taken to give the same rows.
    operator: BinaryOperator,
}

impl Parameters {
    /// Has `state` plan its statement with `sets`.
    pub(super) fn install(
        state: &mut SessionState,
        placeholders: &Placeholders,
        sets: &[ParamValues],
    ) -> Result<()> {
        static STATEMENTS: AtomicU64 = AtomicU64::new(0);
        let sets = sets.iter().map(|set| placeholders.values(set));
        let id = STATEMENTS.fetch_add(1, Ordering::Relaxed);
        let parameters = Arc::new(Self {
            positions: placeholders.names.iter().cloned().zip(0..).collect(),
            sets: sets.collect::<Result<_>>()?,
            operator: BinaryOperator::Custom(format!("#{id}")),
        });
        state.register_expr_planner(Arc::clone(&parameters) as _)?;
        state.config_mut().set_extension(parameters);
        Ok(())
    }

    fn of(state: &SessionState) -> Option<Arc<Self>> {
        state.config().get_extension()
    }

    fn value(&self, placeholder: &str, set: usize) -> Option<&ScalarValue> {
        self.sets.get(set)?.get(*self.positions.get(placeholder)?)
    }

    /// The syntax that stands for a value: a literal if SQL has an exact one, and otherwise
    /// `(placeholder operator set)`, which [`Self::plan_binary_op`] turns into the value.
    fn syntax(&self, placeholder: &str, set: usize) -> Result<ast::Expr> {
        let Some(value) = self.value(placeholder, set) else {
            return plan_err!("{placeholder} is not a parameter; write ?, $1 or $name");
        };
        let number = |number: &dyn ToString| Value::Number(number.to_string(), false);
        Ok(match value {
            ScalarValue::Null => ast::Expr::value(Value::Null),
            ScalarValue::Boolean(Some(flag)) => ast::Expr::value(Value::Boolean(*flag)),
            ScalarValue::Int64(Some(value @ 0..)) => ast::Expr::value(number(value)),
            ScalarValue::Utf8(Some(text)) => {
                ast::Expr::value(Value::SingleQuotedString(text.clone()))
            }
            _ => ast::Expr::Nested(Box::new(ast::Expr::BinaryOp {
                left: Box::new(ast::Expr::value(Value::SingleQuotedString(
                    placeholder.to_owned(),
                ))),
                op: self.operator.clone(),
                right: Box::new(ast::Expr::value(number(&set))),
            })),
        })
    }
}

impl ExprPlanner for Parameters {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        if expr.op == self.operator
            && let Expr::Literal(ScalarValue::Utf8(Some(placeholder)), _) = &expr.left
            && let Expr::Literal(ScalarValue::Int64(Some(set)), _) = &expr.right
            && let Some(value) = self.value(placeholder, *set as usize)
        {
            return Ok(PlannerResult::Planned(lit(value.clone())));
        }
        Ok(PlannerResult::Original(expr))
    }
}
