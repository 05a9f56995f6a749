//! The arguments of `read_csv` and the other functions: a path, then `option => value`.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::Expr as Planned;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CastKind, Expr, ExprWithAlias, FunctionArg, FunctionArgExpr, Value,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use encoding_rs::Encoding;
use indexmap::IndexMap;

use super::csv::{DateOrder, DecimalMark};
use super::format::Format;

/// Bounds the nesting of a type, over which the parser and the planner recurse.
const MAX_TYPE_BYTES: usize = 256;
/// Bounds the memory of a batch of NULL vectors.
const MAX_FIXED_ITEMS: u64 = 1 << 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Function {
    pub(super) name: &'static str,
    /// `None` if each file is one value.
    pub(super) format: Option<Format>,
    options: &'static [&'static str],
}

pub(super) const FUNCTIONS: [Function; 4] = [
    Function {
        name: "read_csv",
        format: Some(Format::Csv),
        options: &[
            "all_text",
            "date_order",
            "decimal",
            "delimiter",
            "encoding",
            "filename",
            "header",
            "ignore_errors",
            "normalize_names",
            "null_padding",
            "nulls",
            "quoted",
            "skip",
            "text_columns",
            "types",
        ],
    },
    Function {
        name: "read_json",
        format: Some(Format::Json),
        options: &["encoding", "filename", "ignore_errors", "types"],
    },
    Function {
        name: "read_parquet",
        format: Some(Format::Parquet),
        options: &["filename", "types"],
    },
    Function {
        name: "read_blob",
        format: None,
        options: &[],
    },
];

/// Whatever is unset is inferred.
#[derive(Debug, Default)]
pub(super) struct Options {
    /// The column that gets each row's file name.
    pub(super) filename: Option<String>,
    pub(super) types: IndexMap<String, DataType>,
    pub(super) ignore_errors: bool,
    pub(super) encoding: Option<&'static Encoding>,
    pub(super) delimiter: Option<u8>,
    pub(super) unquoted: bool,
    pub(super) skip: Option<usize>,
    pub(super) header: Option<bool>,
    pub(super) normalize_names: bool,
    pub(super) null_padding: bool,
    pub(super) nulls: Option<Vec<String>>,
    pub(super) decimal: Option<DecimalMark>,
    pub(super) date_order: Option<DateOrder>,
    pub(super) all_text: bool,
    pub(super) text_columns: Vec<String>,
}

impl Function {
    /// The path and the options of a call.
    pub(super) fn bind(
        self,
        state: &SessionState,
        arguments: &[FunctionArg],
    ) -> Result<(String, Options)> {
        let function = self.name;
        let path = match arguments.first() {
            Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(path))) => text(path),
            _ => None,
        };
        let Some(path) = path else {
            return plan_err!("{function} takes a quoted path first, as in {function}('file')");
        };
        if self.options.is_empty() && arguments.len() > 1 {
            return plan_err!("{function} takes only a path");
        }
        let (mut options, mut given) = (Options::default(), HashSet::new());
        for argument in arguments.iter().skip(1) {
            let Some((name, value)) = named(argument) else {
                return plan_err!("{function}'s options are written name => value, not {argument}");
            };
            let name = name.to_lowercase();
            if !self.options.contains(&name.as_str()) {
                return Err(self.unknown(&name));
            }
            self.set(state, &mut options, &name, value)?;
            if let Some(twice) = given.replace(name) {
                return plan_err!("{function}'s option {twice} is given twice");
            }
        }
        Ok((path, options))
    }

    fn unknown(self, option: &str) -> DataFusionError {
        let (function, known) = (self.name, self.options.join(", "));
        plan_datafusion_err!("{function} has no option {option}; it has {known}")
    }

    fn set(
        self,
        state: &SessionState,
        options: &mut Options,
        name: &str,
        value: &Expr,
    ) -> Result<()> {
        let invalid = |expected: &str| {
            let function = self.name;
            plan_datafusion_err!("{function}'s option {name} must be {expected}, not {value}")
        };
        let word = text(value).unwrap_or_default();
        let flag = || word.parse::<bool>().map_err(|_| invalid("true or false"));
        let words = || texts(value).ok_or_else(|| invalid("a list of strings"));
        match name {
            "delimiter" => {
                options.delimiter = Some(match word.as_bytes() {
                    b"\\t" => b'\t',
                    [byte] if !b"\"\r\n".contains(byte) => *byte,
                    _ => return Err(invalid("one ASCII character or '\\t'")),
                });
            }
            "decimal" => {
                options.decimal = Some(match word.as_str() {
                    "." => DecimalMark::Point,
                    "," => DecimalMark::Comma,
                    _ => return Err(invalid("'.' or ','")),
                });
            }
            "date_order" => {
                options.date_order = Some(match word.to_lowercase().as_str() {
                    "dmy" => DateOrder::DayFirst,
                    "mdy" => DateOrder::MonthFirst,
                    _ => return Err(invalid("'dmy' or 'mdy'")),
                });
            }
            "encoding" => {
                let encoding = Encoding::for_label_no_replacement(word.as_bytes());
                options.encoding = Some(encoding.ok_or_else(|| invalid("a name like 'latin1'"))?);
            }
            "filename" => {
                options.filename = match word.as_str() {
                    "" => return Err(invalid("true, false or a column's name")),
                    "false" => None,
                    "true" => Some("filename".to_owned()),
                    column => Some(column.to_owned()),
                };
            }
            "types" => {
                let expected = || invalid("written like {'zip': 'VARCHAR', 'qty': 'INT'}");
                let Expr::Dictionary(columns) = value else {
                    return Err(expected());
                };
                for column in columns {
                    let (name, spelled) = (&column.key.value, text(&column.value));
                    let data_type = data_type(state, name, &spelled.ok_or_else(expected)?)?;
                    if options.types.insert(name.clone(), data_type).is_some() {
                        return plan_err!("the option types names the column {name:?} twice");
                    }
                }
            }
            "skip" => options.skip = Some(word.parse().map_err(|_| invalid("a number of lines"))?),
            "header" => options.header = Some(flag()?),
            "quoted" => options.unquoted = !flag()?,
            "ignore_errors" => options.ignore_errors = flag()?,
            "normalize_names" => options.normalize_names = flag()?,
            "null_padding" => options.null_padding = flag()?,
            "all_text" => options.all_text = flag()?,
            "nulls" => options.nulls = Some(words()?),
            "text_columns" => options.text_columns = words()?,
            _ => return Err(self.unknown(name)),
        }
        Ok(())
    }
}

/// Both `name => value` and DuckDB's `name = value`.
fn named(argument: &FunctionArg) -> Option<(&str, &Expr)> {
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
        } => Some((&name.value, value)),
        FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::BinaryOp {
            left,
            op: BinaryOperator::Eq,
            right,
        })) => match left.as_ref() {
            Expr::Identifier(name) => Some((&name.value, right)),
            _ => None,
        },
        _ => None,
    }
}

/// The type that `CAST(.. AS spelled)` gives.
fn data_type(state: &SessionState, column: &str, spelled: &str) -> Result<DataType> {
    if spelled.len() > MAX_TYPE_BYTES {
        return plan_err!("the type of column {column:?} is longer than {MAX_TYPE_BYTES} bytes");
    }
    let plan = || {
        let mut parser = Parser::new(&GenericDialect).try_with_sql(spelled).ok()?;
        let data_type = parser.parse_data_type().ok()?;
        parser.expect_token(&Token::EOF).ok()?;
        let expr = Expr::Cast {
            kind: CastKind::Cast,
            expr: Box::new(Expr::value(Value::Null)),
            data_type,
            array: false,
            format: None,
        };
        let (cast, schema) = (ExprWithAlias { expr, alias: None }, DFSchema::empty());
        let cast = state.create_logical_expr_from_sql_expr(cast, &schema);
        match cast.ok()? {
            Planned::Cast(cast) => Some(cast.field),
            _ => None,
        }
    };
    let field = plan();
    // JSON and BLOB are marks on a field, which a file's column would not get.
    if field
        .as_ref()
        .is_some_and(|field| !field.metadata().is_empty())
    {
        return plan_err!(
            "column {column:?} cannot be read as {spelled}; read it as text and CAST it"
        );
    }
    match field.map(|field| field.data_type().clone()) {
        None => plan_err!("'{spelled}', the type given for column {column:?}, is not a SQL type"),
        Some(data_type) if fixed_items(&data_type) > MAX_FIXED_ITEMS => {
            plan_err!("the type of column {column:?} has more than {MAX_FIXED_ITEMS} items a value")
        }
        Some(data_type) => Ok(data_type),
    }
}

/// How many items a NULL of this type occupies.
fn fixed_items(data_type: &DataType) -> u64 {
    match data_type {
        DataType::FixedSizeList(item, size) => {
            fixed_items(item.data_type()).saturating_mul(size.unsigned_abs().into())
        }
        DataType::List(item) => fixed_items(item.data_type()),
        DataType::Struct(fields) => (fields.iter())
            .map(|field| fixed_items(field.data_type()))
            .fold(0, u64::saturating_add),
        _ => 1,
    }
}

fn text(literal: &Expr) -> Option<String> {
    let Expr::Value(literal) = literal else {
        return None;
    };
    match &literal.value {
        Value::SingleQuotedString(text)
        | Value::EscapedStringLiteral(text)
        | Value::Number(text, _) => Some(text.clone()),
        Value::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

fn texts(literal: &Expr) -> Option<Vec<String>> {
    match literal {
        Expr::Array(array) => array.elem.iter().map(text).collect(),
        one => Some(vec![text(one)?]),
    }
}
