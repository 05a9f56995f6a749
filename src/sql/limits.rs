//! The limits on a statement.
//!
//! The parser limits how deeply parentheses nest, but builds `a OR b OR ..` in a loop, and cloning
//! or dropping such a tree recurses. So the tokens are checked before there is a tree, with a
//! generous bound; the tree is then measured exactly, and so is the plan.

use std::ops::ControlFlow;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::{self as logical, LogicalPlan, Operator};
use datafusion::sql::sqlparser::ast::{Expr, Query, Select, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::table::check_column_count;

const MAX_STATEMENT_BYTES: usize = 16 << 20;
const MAX_EXPRESSION_DEPTH: usize = 1_000;

/// Tables and subqueries in one statement.
const MAX_RELATIONS: usize = 2_000;
/// Joins, filters, projections and so on, stacked on one another.
const MAX_PLAN_DEPTH: usize = 128;
/// Lists and structs inside one another in a type, and `[]` after a value.
pub(super) const MAX_TYPE_DEPTH: usize = 32;
/// The bound on tokens, loose enough that it refuses no usual expression of the permitted depth.
const MAX_TOKEN_DEPTH: usize = 20 * MAX_EXPRESSION_DEPTH;
/// The levels of all the expressions on one path through a plan, which the optimizer may merge.
const MAX_MERGED_DEPTH: usize = 10 * MAX_EXPRESSION_DEPTH;
/// A node of a plan takes as much stack as this many levels of an expression.
const LEVELS_PER_NODE: usize = 4;

pub(super) fn check_size(sql: &str) -> Result<()> {
    if sql.len() > MAX_STATEMENT_BYTES {
        return plan_err!(
            "the statement has {} bytes, and the limit is {MAX_STATEMENT_BYTES}; split it, or load the rows from a file",
            sql.len()
        );
    }
    Ok(())
}

fn too_deep() -> DataFusionError {
    plan_datafusion_err!(
        "an expression is too deep; the limit is {MAX_EXPRESSION_DEPTH} levels, and each operator of a chain is one. IN (..) and CASE take any number of values"
    )
}

pub(super) fn type_too_deep() -> DataFusionError {
    plan_datafusion_err!("a type or a run of [] is too deep; the limit is {MAX_TYPE_DEPTH}")
}

fn too_many_relations() -> DataFusionError {
    plan_datafusion_err!(
        "the statement has too many tables and subqueries; the limit is {MAX_RELATIONS}"
    )
}

/// The tokens between one pair of brackets, or between `CASE` and `END`.
#[derive(Default)]
struct Group {
    is_case: bool,
    /// Tokens of the current item of the list, and the deepest group inside it.
    run: usize,
    inner: usize,
    deepest_item: usize,
    subscripts: usize,
}

impl Group {
    fn depth(&self) -> usize {
        self.deepest_item.max(self.run + self.inner)
    }
}

fn keyword(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// Returns an upper bound on the depth of the tree and the plan of `tokens`.
pub(super) fn check_tokens(tokens: &[TokenWithSpan]) -> Result<usize> {
    check_unguarded_nesting(tokens)?;
    let mut outer = Vec::new();
    let mut group = Group::default();
    let (mut relations, mut deepest) = (0, 0);
    for TokenWithSpan { token, .. } in tokens {
        let keyword = keyword(token);
        group.run += 1;
        group.subscripts = if *token == Token::LBracket {
            group.subscripts + 1
        } else {
            0
        };
        if group.subscripts > MAX_TYPE_DEPTH {
            return Err(type_too_deep());
        }
        match (token, keyword) {
            (Token::LParen | Token::LBracket | Token::LBrace, _) | (_, Keyword::CASE) => {
                let is_case = keyword == Keyword::CASE;
                outer.push(std::mem::replace(
                    &mut group,
                    Group {
                        is_case,
                        ..Group::default()
                    },
                ));
            }
            (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, Keyword::END)
                if group.is_case == (keyword == Keyword::END) =>
            {
                if let Some(parent) = outer.pop() {
                    let closed = std::mem::replace(&mut group, parent);
                    group.inner = group.inner.max(closed.depth());
                }
            }
            (Token::Comma, _) | (_, Keyword::WHEN | Keyword::SELECT) => {
                (group.deepest_item, group.run, group.inner) = (group.depth(), 0, 0);
            }
            (_, Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::MINUS) => {
                relations += 1
            }
            _ => {}
        }
        deepest = deepest.max(group.depth() + outer.len());
        if deepest > MAX_TOKEN_DEPTH || outer.len() > MAX_EXPRESSION_DEPTH {
            return Err(too_deep());
        }
        if relations > MAX_RELATIONS {
            return Err(too_many_relations());
        }
    }
    // A long list of tables or CTEs is flat here, and becomes a deep plan.
    Ok((deepest + relations).max(tokens.len() / 4))
}

/// Nested `EXPLAIN`s and types do not count towards the `recursion_limit` of sqlparser 0.62.
fn check_unguarded_nesting(tokens: &[TokenWithSpan]) -> Result<()> {
    let is_explain = |token: &&TokenWithSpan| keyword(&token.token) == Keyword::EXPLAIN;
    if tokens.first().filter(is_explain).is_some()
        && tokens.iter().filter(is_explain).count() > MAX_TYPE_DEPTH
    {
        return plan_err!("EXPLAIN cannot be explained");
    }
    let mut depth = 0_usize;
    for (before, token) in tokens.iter().zip(tokens.iter().skip(1)) {
        depth = match (keyword(&before.token), &token.token) {
            (Keyword::ARRAY | Keyword::STRUCT, Token::Lt) => depth + 1,
            (_, Token::Gt) => depth.saturating_sub(1),
            (_, Token::ShiftRight) => depth.saturating_sub(2),
            _ => depth,
        };
        if depth > MAX_TYPE_DEPTH {
            return Err(type_too_deep());
        }
    }
    Ok(())
}

/// Measures a parsed statement, or a part of one.
pub(super) fn check_tree(tree: &impl Visit) -> Result<()> {
    match tree.visit(&mut Measure::default()) {
        ControlFlow::Continue(()) => Ok(()),
        ControlFlow::Break(error) => Err(error),
    }
}

#[derive(Default)]
struct Measure {
    depth: usize,
    relations: usize,
}

impl Measure {
    fn count_relation(&mut self) -> ControlFlow<DataFusionError> {
        self.relations += 1;
        if self.relations > MAX_RELATIONS {
            return ControlFlow::Break(too_many_relations());
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for Measure {
    type Break = DataFusionError;

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<Self::Break> {
        self.depth += 1;
        if self.depth > MAX_EXPRESSION_DEPTH {
            return ControlFlow::Break(too_deep());
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<Self::Break> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<Self::Break> {
        self.count_relation()
    }

    fn pre_visit_table_factor(&mut self, _: &TableFactor) -> ControlFlow<Self::Break> {
        self.count_relation()
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Self::Break> {
        match check_column_count(select.projection.len()) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => ControlFlow::Break(error),
        }
    }
}

/// Refuses a plan that is too deep. Returns an upper bound on the stack that optimizing
/// and running it takes, in levels of an expression.
pub(super) fn check_plan(plan: &LogicalPlan) -> Result<usize> {
    check_plan_below(plan, 0, 0)
}

fn check_plan_below(plan: &LogicalPlan, mut steps: usize, mut levels: usize) -> Result<usize> {
    // An alias disappears, and a chain of unions becomes one operator.
    let is_free = matches!(plan, LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_));
    steps += usize::from(!is_free);
    if steps > MAX_PLAN_DEPTH {
        return plan_err!(
            "the query stacks too many joins, subqueries and views on one another; the limit is {MAX_PLAN_DEPTH} steps"
        );
    }
    let mut deepest = 0;
    plan.apply_expressions(|expr| {
        deepest = deepest.max(merged_depth(expr)?);
        Ok(TreeNodeRecursion::Continue)
    })?;
    levels += deepest + if is_free { 1 } else { LEVELS_PER_NODE };
    if levels > MAX_MERGED_DEPTH {
        return plan_err!(
            "the query's expressions are too deep together; the limit is {MAX_MERGED_DEPTH} levels. IN (..) and CASE take any number of values"
        );
    }

    deepest = levels;
    plan.apply_subqueries(|subquery| {
        deepest = deepest.max(check_plan_below(subquery, steps, levels)?);
        Ok(TreeNodeRecursion::Continue)
    })?;
    for input in plan.inputs() {
        deepest = deepest.max(check_plan_below(input, steps, levels)?);
    }
    Ok(deepest)
}

/// The optimizer makes one chain of the operands of `AND` or `OR`, however they were grouped.
fn merged_depth(expr: &logical::Expr) -> Result<usize> {
    let (mut deepest, mut sum) = (0, 0);
    expr.apply_children(|child| {
        let depth = merged_depth(child)?;
        (deepest, sum) = (depth.max(deepest), sum + depth);
        Ok(TreeNodeRecursion::Continue)
    })?;
    let is_chain = matches!(expr, logical::Expr::BinaryExpr(binary)
        if matches!(binary.op, Operator::And | Operator::Or));
    Ok(if is_chain { sum } else { deepest + 1 })
}
