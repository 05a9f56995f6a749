//! Runs DataFusion's expression simplifier without the rewrites that change a result.
//!
//! Its rewrites cannot be turned off one by one. So what a wrong one would match is wrapped in a
//! function that returns its argument, and unwrapped when the simplifier is done. No plan that
//! another rule sees has that function.

mod casts;
mod identities;
mod in_lists;

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, internal_datafusion_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use super::tree::{input_schema, map_expressions, mentions};
use super::{Rewritten, time_units};

/// The name of DataFusion's rule.
pub(super) const NAME: &str = "simplify_expressions";
const OPAQUE: &str = "lance_opaque";

/// Takes the place of DataFusion's rule, which it holds.
#[derive(Debug)]
pub(super) struct GuardedSimplifier(pub(super) Arc<dyn OptimizerRule + Send + Sync>);

impl OptimizerRule for GuardedSimplifier {
    fn name(&self) -> &str {
        NAME
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(&self, node: LogicalPlan, config: &dyn OptimizerConfig) -> Rewritten {
        let has_cast = mentions(&node, casts::is_cast_of_variable);
        if !has_cast
            && !mentions(&node, |it| {
                in_lists::combines(it) || identities::matches(it)
            })
        {
            return self.0.rewrite(node, config);
        }
        let schema = match has_cast {
            true => input_schema(&node)?,
            false => DFSchema::empty(),
        };
        let is_aggregate = matches!(node, LogicalPlan::Aggregate(_));
        let hidden = map_expressions(node, |expr| hide_all(expr, &schema))?;
        let simplified = self.0.rewrite(hidden.data, config)?;
        if !hidden.transformed {
            return Ok(simplified);
        }
        simplified.data.transform_down(|node| {
            // An aggregate may come back beneath a new projection.
            let next = match is_aggregate && matches!(node, LogicalPlan::Projection(_)) {
                true => TreeNodeRecursion::Continue,
                false => TreeNodeRecursion::Jump,
            };
            let node = map_expressions(node, |expr| reveal_all(expr, &schema))?;
            Ok(Transformed::new(node.data, true, next))
        })
    }
}

/// Coerces and simplifies an expression that is in no plan, with the corrections.
pub(crate) fn simplify(simplifier: &ExprSimplifier, expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let aligned = time_units::align_comparisons(expr, schema)?.data;
    let hidden = hide_all(simplifier.coerce(aligned, schema)?, schema)?.data;
    Ok(reveal_all(simplifier.simplify(hidden)?, schema)?.data)
}

fn hide_all(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    in_lists::hide_overlaps(expr)?.transform_data(|expr| {
        expr.transform_up(|expr| match casts::is_unsafe_to_unwrap(&expr, schema) {
            true => Ok(Transformed::yes(hide(expr))),
            false => Ok(identities::hide_operand(expr)),
        })
    })
}

fn reveal_all(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    expr.transform_up(|expr| match expr {
        Expr::ScalarFunction(mut call) if call.name() == OPAQUE && call.args.len() == 1 => {
            Ok(Transformed::yes(call.args.remove(0)))
        }
        other => Ok(casts::unwrap_exactly(other, schema)),
    })
}

/// Keeps rewrites from matching `expr` together with what is around it. A constant is still folded.
fn hide(expr: Expr) -> Expr {
    ScalarUDF::from(Opaque(Signature::any(1, Volatility::Immutable))).call(vec![expr])
}

/// Like [`hide`], but the result is never folded, and equals no other expression.
fn hide_as_volatile(expr: Expr) -> Expr {
    ScalarUDF::from(Opaque(Signature::any(1, Volatility::Volatile))).call(vec![expr])
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Opaque(Signature);

impl ScalarUDFImpl for Opaque {
    fn name(&self) -> &str {
        OPAQUE
    }

    fn schema_name(&self, args: &[Expr]) -> Result<String> {
        Ok(argument(args)?.schema_name().to_string())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        argument(types).cloned()
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        argument(args.arg_fields).cloned()
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        argument(&args.args).cloned()
    }
}

fn argument<T>(arguments: &[T]) -> Result<&T> {
    let first = arguments.first();
    first.ok_or_else(|| internal_datafusion_err!("{OPAQUE} takes one argument"))
}
