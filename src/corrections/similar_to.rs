//! Makes `SIMILAR TO` match the whole string, with `%` and `_` as wildcards.
//!
//! `similar_to` of DataFusion 54 takes the pattern for a regular expression, and finds it anywhere.

use datafusion::common::not_impl_err;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator, binary_expr, lit};
use datafusion::optimizer::OptimizerConfig;

use super::tree::{map_expressions, mentions};
use super::{Rewritten, Rule};

pub(super) const RULE: Rule = Rule {
    name: "lance_similar_to",
    applies: |node| mentions(node, |expr| matches!(expr, Expr::SimilarTo(_))),
    steps: &[as_regex_match],
};

fn as_regex_match(node: LogicalPlan, _: &dyn OptimizerConfig) -> Rewritten {
    map_expressions(node, |expr| {
        expr.transform_up(|expr| {
            let Expr::SimilarTo(like) = expr else {
                return Ok(Transformed::no(expr));
            };
            let Expr::Literal(pattern, _) = &*like.pattern else {
                return not_impl_err!(
                    "the pattern of SIMILAR TO must be a literal; use ~ for others"
                );
            };
            let regex = match pattern.try_as_str().flatten() {
                Some(pattern) => lit(to_regex(pattern, like.escape_char.unwrap_or('\\'))),
                None => lit(pattern.clone()),
            };
            let operator = match like.negated {
                true => Operator::RegexNotMatch,
                false => Operator::RegexMatch,
            };
            Ok(Transformed::yes(binary_expr(*like.expr, operator, regex)))
        })
    })
}

fn to_regex(pattern: &str, escape: char) -> String {
    let literal = |c: char| format!("\\x{{{:x}}}", u32::from(c));
    let (mut regex, mut chars, mut open_brackets) = (String::new(), pattern.chars(), 0_u32);
    while let Some(c) = chars.next() {
        match c {
            _ if c == escape => match chars.next().unwrap_or(escape) {
                // As in PostgreSQL, `\d` and its kin are classes.
                class if class.is_ascii_alphabetic() => regex.extend(['\\', class]),
                other => regex.push_str(&literal(other)),
            },
            '%' if open_brackets == 0 => regex.push_str(".*"),
            '_' if open_brackets == 0 => regex.push('.'),
            '.' | '^' | '$' if open_brackets == 0 => regex.push_str(&literal(c)),
            '\\' => regex.push_str(&literal(c)),
            _ => {
                open_brackets =
                    (open_brackets + u32::from(c == '[')).saturating_sub((c == ']').into());
                regex.push(c);
            }
        }
    }
    format!("(?s)^(?:{regex})$")
}
