//! `read_csv('file', option => value, ..)`, whose options override what is inferred.

use std::sync::Arc;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::datasource::provider_as_source;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, TableFactor, Value,
};
use encoding_rs::Encoding;

use super::csv::{self, DateOrder, DecimalMark, Options};
use super::paths::Files;
use crate::files::FileObserver;

#[derive(Debug)]
pub(super) struct ReadCsv(pub(super) Arc<dyn FileObserver>);

impl RelationPlanner for ReadCsv {
    fn plan_relation(
        &self,
        relation: TableFactor,
        _context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (arguments, alias) = match relation {
            TableFactor::Table {
                name,
                args: Some(arguments),
                alias,
                ..
            } if name.to_string().eq_ignore_ascii_case("read_csv") => (arguments.args, alias),
            other => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        let Some((FunctionArg::Unnamed(FunctionArgExpr::Expr(path)), rest)) =
            arguments.split_first()
        else {
            return plan_err!("read_csv takes a path first, as in read_csv('file.csv')");
        };
        let mut options = Options::default();
        for argument in rest {
            let (name, value) = named(argument)?;
            set(&mut options, &name.to_lowercase(), value)?;
        }
        let table = csv::open(&Files::find(&text(path)?)?, &options, &self.0)?;
        let plan = LogicalPlanBuilder::scan("read_csv", provider_as_source(table), None)?;
        let planned = PlannedRelation::new(plan.build()?, alias);
        Ok(RelationPlanning::Planned(Box::new(planned)))
    }
}

/// Both `name => value` and DuckDB's `name = value`.
fn named(argument: &FunctionArg) -> Result<(&str, &Expr)> {
    match argument {
        FunctionArg::Named {
            name,
            arg: FunctionArgExpr::Expr(value),
            ..
        }
        | FunctionArg::ExprNamed {
            name: Expr::Identifier(name),
            arg: FunctionArgExpr::Expr(value),
            ..
        } => return Ok((&name.value, value)),
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::BinaryOp {
            left,
            op: BinaryOperator::Eq,
            right,
        })) => {
            if let Expr::Identifier(name) = left.as_ref() {
                return Ok((&name.value, right));
            }
        }
        _ => {}
    }
    plan_err!("read_csv's options are written name => value, not {argument}")
}

fn set(options: &mut Options, name: &str, value: &Expr) -> Result<()> {
    let invalid = |expected: &str| {
        plan_datafusion_err!("read_csv's option {name} must be {expected}, not {value}")
    };
    let flag = || (text(value)?.parse::<bool>()).map_err(|_| invalid("true or false"));
    match name {
        "delimiter" => {
            options.delimiter = Some(match text(value)?.as_bytes() {
                b"\\t" => b'\t',
                [byte] if !b"\"\r\n".contains(byte) => *byte,
                _ => return Err(invalid("one ASCII character or '\\t'")),
            });
        }
        "decimal" => {
            options.decimal = Some(match text(value)?.as_str() {
                "." => DecimalMark::Point,
                "," => DecimalMark::Comma,
                _ => return Err(invalid("'.' or ','")),
            });
        }
        "date_order" => {
            options.date_order = Some(match text(value)?.to_lowercase().as_str() {
                "dmy" => DateOrder::DayFirst,
                "mdy" => DateOrder::MonthFirst,
                _ => return Err(invalid("'dmy' or 'mdy'")),
            });
        }
        "encoding" => {
            let encoding = Encoding::for_label_no_replacement(text(value)?.as_bytes());
            options.encoding = Some(encoding.ok_or_else(|| invalid("a name like 'latin1'"))?);
        }
        "skip" => {
            let lines = text(value)?.parse();
            options.skip = Some(lines.map_err(|_| invalid("a number of lines"))?);
        }
        "header" => options.header = Some(flag()?),
        "quoted" => options.unquoted = !flag()?,
        "normalize_names" => options.normalize_names = flag()?,
        "null_padding" => options.null_padding = flag()?,
        "all_text" => options.all_text = flag()?,
        "nulls" => options.nulls = Some(texts(value)?),
        "text_columns" => options.text_columns = texts(value)?,
        _ => {
            return plan_err!(
                "read_csv has no option {name}; it has all_text, date_order, decimal, delimiter, \
                 encoding, header, normalize_names, null_padding, nulls, quoted, skip and \
                 text_columns"
            );
        }
    }
    Ok(())
}

fn text(literal: &Expr) -> Result<String> {
    if let Expr::Value(literal) = literal {
        match &literal.value {
            Value::SingleQuotedString(text)
            | Value::EscapedStringLiteral(text)
            | Value::Number(text, _) => return Ok(text.clone()),
            Value::Boolean(flag) => return Ok(flag.to_string()),
            _ => {}
        }
    }
    plan_err!("read_csv takes literal values, not {literal}")
}

fn texts(literal: &Expr) -> Result<Vec<String>> {
    match literal {
        Expr::Array(array) => array.elem.iter().map(text).collect(),
        one => Ok(vec![text(one)?]),
    }
}
