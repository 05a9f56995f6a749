//! The types `JSON` and `BLOB`, which are text and bytes with a mark in their field's metadata.
//!
//! A cast of DataFusion 54 neither checks such a value nor gives it the mark, so each cast to one of
//! them becomes a function that does.

use std::sync::Arc;

use arrow::array::{AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, exec_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::logical_expr::{
    Cast, ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, TryCast, Volatility,
};
use datafusion::optimizer::{AnalyzerRule, OptimizerConfig, OptimizerRule};
use datafusion::sql::sqlparser::ast;
use lance_arrow::FieldExt;
use lance_arrow::json::{decode_json, is_arrow_json_field};

use crate::table::{blob_field, json};

#[derive(Debug)]
pub(super) struct Types {
    /// The planner that the session had, which is asked first.
    pub(super) own: Option<Arc<dyn TypePlanner>>,
}

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        if let Some(own) = &self.own
            && let Some(field) = own.plan_type_field(sql_type)?
        {
            return Ok(Some(field));
        }
        Ok(match sql_type {
            ast::DataType::JSON | ast::DataType::JSONB => Some(Arc::new(json::field(""))),
            ast::DataType::Blob(None) => Some(Arc::new(blob_field(""))),
            _ => None,
        })
    }
}

/// `expr` with a function in place of each cast to `JSON` or `BLOB`.
pub(crate) fn rewrite_casts(expr: Expr) -> Result<Transformed<Expr>> {
    expr.transform_up(|expr| {
        Ok(match special_cast(&expr) {
            Some((value, target)) => {
                let signature = Signature::any(1, Volatility::Immutable);
                let function = ScalarUDF::from(Conversion { target, signature });
                Transformed::yes(function.call(vec![value.clone()]))
            }
            None => Transformed::no(expr),
        })
    })
}

fn special_cast(expr: &Expr) -> Option<(&Expr, Target)> {
    let (value, field, json) = match expr {
        Expr::Cast(Cast { expr, field }) => (expr, field, Target::Json),
        Expr::TryCast(TryCast { expr, field }) => (expr, field, Target::JsonOrNull),
        _ => return None,
    };
    match field.data_type() {
        DataType::Utf8 if is_arrow_json_field(field) => Some((value, json)),
        DataType::LargeBinary if field.is_blob() => Some((value, Target::Blob)),
        _ => None,
    }
}

/// Also a rule of the optimizer, because PREPARE folds constants without running the analyzer.
#[derive(Debug)]
pub(super) struct RewriteCasts;

impl RewriteCasts {
    const NAME: &str = "lance_casts";

    fn run(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
        let search = plan.apply_with_subqueries(|node| {
            node.apply_expressions(|expr| {
                Ok(
                    match expr.exists(|part| Ok(special_cast(part).is_some()))? {
                        true => TreeNodeRecursion::Stop,
                        false => TreeNodeRecursion::Continue,
                    },
                )
            })
        })?;
        if search != TreeNodeRecursion::Stop {
            return Ok(Transformed::no(plan));
        }
        plan.transform_up_with_subqueries(|node| {
            let names = NamePreserver::new(&node);
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(rewrite_casts(expr)?.update_data(|expr| name.restore(expr)))
            })
        })
    }
}

impl AnalyzerRule for RewriteCasts {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        Ok(Self::run(plan)?.data)
    }
}

impl OptimizerRule for RewriteCasts {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        Self::run(plan)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Target {
    Json,
    JsonOrNull,
    Blob,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Conversion {
    target: Target,
    signature: Signature,
}

impl Conversion {
    fn field(&self) -> Field {
        match self.target {
            Target::Json | Target::JsonOrNull => json::field(self.name()),
            Target::Blob => blob_field(self.name()),
        }
    }

    fn check(&self, from: &DataType) -> Result<()> {
        use DataType::*;
        match (from, self.target) {
            (Dictionary(_, values), _) => self.check(values),
            (Null | Utf8 | LargeUtf8 | Utf8View, _) => Ok(()),
            (Binary | LargeBinary | BinaryView | FixedSizeBinary(_), Target::Blob) => Ok(()),
            (_, Target::Blob) => plan_err!("cannot cast {from} to BLOB"),
            _ if from.is_numeric() || *from == Boolean => Ok(()),
            _ => plan_err!("cannot cast {from} to JSON"),
        }
    }
}

impl ScalarUDFImpl for Conversion {
    fn name(&self) -> &str {
        match self.target {
            Target::Json => "cast_to_json",
            Target::JsonOrNull => "try_cast_to_json",
            Target::Blob => "cast_to_blob",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.field().data_type().clone())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        for from in call.arg_fields {
            self.check(from.data_type())?;
        }
        Ok(Arc::new(self.field()))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [values] = datafusion::common::utils::take_function_args(self.name(), call.args)?;
        let values = values.into_array(call.number_rows)?;
        if self.target == Target::Blob {
            return Ok(ColumnarValue::Array(cast(&values, &DataType::LargeBinary)?));
        }
        // The text is the one that a column would give back, so that the two compare equal.
        let normalize = |text: Option<&str>| match text.map(json::encode).transpose() {
            Ok(stored) => Ok(stored.as_deref().map(decode_json)),
            Err(_) if self.target == Target::JsonOrNull => Ok(None),
            Err(why) => exec_err!("{why}"),
        };
        let texts = cast(&values, &DataType::Utf8View)?;
        let texts = texts.as_string_view().iter().map(normalize);
        let texts: StringArray = texts.collect::<Result<_>>()?;
        Ok(ColumnarValue::Array(Arc::new(texts)))
    }
}
