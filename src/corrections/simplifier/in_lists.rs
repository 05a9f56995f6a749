//! Keeps two IN lists on one value from being merged into one.
//!
//! `inlist_intersection` and `inlist_except` of DataFusion 54 treat the lists as sets of different
//! values, none NULL, and the value as not NULL. So `a IN (b, c) AND a IN (1, 2)` becomes false.
//! The simplifier also makes such lists out of equalities, and ANDs out of NOT and CASE.

use std::cell::RefCell;
use std::collections::HashSet;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::{Expr, Operator};

use super::hide;
use crate::corrections::tree::{is_constant, operator};

/// What an expression tests against lists, or against what may become one.
#[derive(Default)]
struct Tests {
    /// `None` stands for any value that names no column.
    columns: HashSet<Option<Column>>,
    has_negation: bool,
}

impl Tests {
    fn of_node(expr: &Expr) -> Self {
        let (value, has_negation) = match expr {
            Expr::InList(test) => (Some(&test.expr), test.negated),
            Expr::BinaryExpr(test) if matches!(test.op, Operator::Eq | Operator::NotEq) => {
                let value = match is_constant(&test.right) {
                    true => Some(&test.left),
                    false => is_constant(&test.left).then_some(&test.right),
                };
                (value, test.op == Operator::NotEq)
            }
            _ => (None, matches!(expr, Expr::Not(_))),
        };
        let mut columns = HashSet::new();
        if let Some(value) = value {
            columns.extend(value.column_refs().into_iter().cloned().map(Some));
            if columns.is_empty() {
                columns.insert(None);
            }
        }
        Self {
            columns,
            has_negation,
        }
    }

    fn add(&mut self, mut other: Self) {
        // The smaller set is the one that moves, since chains of ANDs can be long.
        if self.columns.len() < other.columns.len() {
            std::mem::swap(&mut self.columns, &mut other.columns);
        }
        self.columns.extend(other.columns);
        self.has_negation |= other.has_negation;
    }
}

pub(super) fn combines(expr: &Expr) -> bool {
    matches!(operator(expr), Some(Operator::And | Operator::Or)) || matches!(expr, Expr::Case(_))
}

/// Hides each operand of an AND, OR or CASE that tests a column that an earlier operand tests.
pub(super) fn hide_overlaps(expr: Expr) -> Result<Transformed<Expr>> {
    // For each expression that has been entered, the tests of its finished operands.
    let open = RefCell::new(Vec::<Vec<Tests>>::new());
    let enter = |expr: Expr| -> Result<Transformed<Expr>> {
        open.borrow_mut().push(vec![]);
        Ok(Transformed::no(expr))
    };
    let leave = |expr: Expr| -> Result<Transformed<Expr>> {
        let operands = open.borrow_mut().pop().unwrap_or_default();
        // The union that an OR makes of plain lists is right, and worth having.
        let is_union = operator(&expr) == Some(Operator::Or)
            && !operands.iter().any(|tests| tests.has_negation);
        let (mut all, mut overlaps) = (Tests::of_node(&expr), vec![]);
        for tests in operands {
            overlaps.push(!all.columns.is_disjoint(&tests.columns));
            all.add(tests);
        }
        if let Some(siblings) = open.borrow_mut().last_mut() {
            siblings.push(all);
        }
        if is_union || !combines(&expr) || !overlaps.contains(&true) {
            return Ok(Transformed::no(expr));
        }
        let mut overlaps = overlaps.into_iter();
        expr.map_children(|operand| {
            // The type of a hidden CASE takes time exponential in its nesting to find.
            match overlaps.next() == Some(true) && !matches!(operand, Expr::Case(_)) {
                true => Ok(Transformed::yes(hide(operand))),
                false => Ok(Transformed::no(operand)),
            }
        })
    };
    expr.transform_down_up(enter, leave)
}
