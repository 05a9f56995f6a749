//! Makes `->` and `->>` bind more tightly than any operator but `::`.
//!
//! sqlparser 0.62 reads `j ->> 'a' = 'b'` as `j ->> ('a' = 'b')`. `AT TIME ZONE` has the wanted
//! precedence, so `j -> k` passes through the parser as `j AT TIME ZONE marker AT TIME ZONE k`, and
//! is put back in the syntax tree.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, Value};
use datafusion::sql::sqlparser::dialect::Dialect;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

// No unquoted word looks like these, so a user's text cannot be mistaken for one.
const MARKERS: [&str; 2] = ["->", "->>"];

/// Does nothing in a dialect that writes lambdas with `->`.
pub(super) fn rewrite(
    tokens: Vec<TokenWithSpan>,
    dialect: &dyn Dialect,
) -> Result<Vec<TokenWithSpan>> {
    let is_arrow = |token: &TokenWithSpan| matches!(token.token, Token::Arrow | Token::LongArrow);
    if dialect.supports_lambda_functions() || !tokens.iter().any(is_arrow) {
        return Ok(tokens);
    }
    // pgvector's operator, which would fail on a keyword that the user never wrote.
    let is_distance =
        |pair: &[TokenWithSpan; 2]| pair[0].token == Token::Lt && pair[1].token == Token::Arrow;
    if tokens.array_windows().any(is_distance) {
        return plan_err!("<-> is not supported; write array_distance(a, b)");
    }
    let mut rewritten = Vec::with_capacity(tokens.len());
    let mut tokens = tokens.into_iter().peekable();
    while let Some(token) = tokens.next() {
        if !is_arrow(&token) {
            rewritten.push(token);
            continue;
        }
        let placed = |new| TokenWithSpan::new(new, token.span);
        let operator = ["AT", "TIME", "ZONE"].map(|word| placed(Token::make_keyword(word)));
        rewritten.extend(operator.clone());
        rewritten.push(placed(Token::make_word(&token.to_string(), None)));
        rewritten.extend(operator);
        // The sign of a negative index would apply to the rest of a chain.
        if let Some(minus) = tokens.next_if(|next| next.token == Token::Minus) {
            match tokens.next_if(|next| matches!(next.token, Token::Number(..))) {
                Some(n) => {
                    rewritten.extend([placed(Token::LParen), minus, n, placed(Token::RParen)])
                }
                None => rewritten.push(minus),
            }
        }
    }
    Ok(rewritten)
}

/// Undoes [`rewrite`] at the root of `expr`. The custom operator tells the planner that the operands
/// are grouped as they were meant.
pub(in crate::sql) fn restore_json_arrow(expr: &mut Expr) {
    if let Expr::AtTimeZone {
        timestamp: inner,
        time_zone: key,
    } = expr
        && let Expr::AtTimeZone {
            timestamp: value,
            time_zone: marker,
        } = &mut **inner
        && let Expr::Identifier(marker) = &**marker
        && marker.quote_style.is_none()
        && MARKERS.contains(&marker.value.as_str())
    {
        let take = |part| std::mem::replace(part, Box::new(Expr::value(Value::Null)));
        *expr = Expr::BinaryOp {
            op: BinaryOperator::Custom(marker.value.clone()),
            left: take(value),
            right: take(key),
        };
    }
}
