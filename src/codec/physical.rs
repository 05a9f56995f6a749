//! The codec for plan nodes.

use std::fmt;
use std::sync::Arc;

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion_expr::{AggregateUDF, Operator, ScalarUDF, WindowUDF};
use datafusion_physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use prost::Message;

use super::deferred::DeferredExec;
use super::scan::ScanMessage;
use super::search::SearchMessage;
use super::source::OpenVersions;
use super::{damaged, decode, frame, kind, unframe};
use crate::functions::DecimalArithmetic;
use crate::physical_plan;
use crate::scan::{LanceJoinKeysExec, LanceScanExec};
use crate::search::SearchExec;

/// Serialises the scan, search, writer and commit nodes of Lance tables.
///
/// A decoded node reads the version that was planned, with the object stores that its task's
/// `RuntimeEnv` has or else the credentials in the environment. Keep one codec for many plans: it
/// remembers the versions that they opened. The default passes other nodes to Ballista's codec.
#[derive(Clone)]
pub struct LancePhysicalCodec {
    inner: Arc<dyn PhysicalExtensionCodec>,
    versions: OpenVersions,
}

impl LancePhysicalCodec {
    /// A codec that passes other nodes and expressions, and all functions, to `inner`.
    pub fn new(inner: Arc<dyn PhysicalExtensionCodec>) -> Self {
        let versions = OpenVersions::new();
        Self { inner, versions }
    }
}

impl Default for LancePhysicalCodec {
    fn default() -> Self {
        Self::new(Arc::new(BallistaPhysicalExtensionCodec::default()))
    }
}

impl fmt::Debug for LancePhysicalCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LancePhysicalCodec")
            .field(&self.inner)
            .finish()
    }
}

impl PhysicalExtensionCodec for LancePhysicalCodec {
    fn try_encode(&self, node: Arc<dyn ExecutionPlan>, buf: &mut Vec<u8>) -> Result<()> {
        buf.extend(if let Some(scan) = node.downcast_ref::<LanceScanExec>() {
            frame(kind::SCAN, &ScanMessage::new(scan, self)?.encode_to_vec())
        } else if let Some(search) = node.downcast_ref::<SearchExec>() {
            frame(kind::SEARCH, &SearchMessage::new(search)?.encode_to_vec())
        } else if node.is::<LanceJoinKeysExec>() {
            frame(kind::JOIN_KEYS, &[])
        } else if let Some(deferred) = node.downcast_ref::<DeferredExec>() {
            deferred.bytes.to_vec()
        } else if let Some(body) = physical_plan::encode_node(node.as_ref()) {
            frame(kind::WRITE, &body?)
        } else {
            return self.inner.try_encode(node, buf);
        });
        Ok(())
    }

    fn try_decode(
        &self,
        buf: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        ctx: &TaskContext,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let node = match unframe(buf)? {
            None => return self.inner.try_decode(buf, inputs, ctx),
            Some((kind::WRITE, body)) => return physical_plan::decode_node(body, inputs),
            // A decoded scan has no use for a join's keys, so only the node's input arrives.
            Some((kind::JOIN_KEYS, _)) if let [input] = inputs => return Ok(Arc::clone(input)),
            Some((kind::SCAN, body)) => {
                decode::<ScanMessage>(body)?.into_node(buf, ctx, self, &self.versions)?
            }
            Some((kind::SEARCH, body)) => {
                decode::<SearchMessage>(body)?.into_node(buf, inputs, &self.versions)?
            }
            Some(_) => return Err(damaged("it is no plan node")),
        };
        Ok(Arc::new(node))
    }

    fn try_decode_expr(
        &self,
        buf: &[u8],
        inputs: &[Arc<dyn PhysicalExpr>],
    ) -> Result<Arc<dyn PhysicalExpr>> {
        let (op, left, right) = match (unframe(buf)?, inputs) {
            (None, _) => return self.inner.try_decode_expr(buf, inputs),
            (Some((kind::DECIMAL_ARITHMETIC, op)), [left, right]) => (op, left, right),
            _ => return Err(damaged("it is no expression")),
        };
        let op = match op {
            b"+" => Operator::Plus,
            b"-" => Operator::Minus,
            b"*" => Operator::Multiply,
            _ => return Err(damaged("it is no operator")),
        };
        // The operands' types are not known here, so it arrives as DataFusion's own expression.
        Ok(Arc::new(BinaryExpr::new(
            Arc::clone(left),
            op,
            Arc::clone(right),
        )))
    }

    fn try_encode_expr(&self, node: &Arc<dyn PhysicalExpr>, buf: &mut Vec<u8>) -> Result<()> {
        let Some(arithmetic) = node.downcast_ref::<DecimalArithmetic>() else {
            return self.inner.try_encode_expr(node, buf);
        };
        let op = arithmetic.original.op().to_string();
        buf.extend(frame(kind::DECIMAL_ARITHMETIC, op.as_bytes()));
        Ok(())
    }

    super::pass_functions_to_inner!();
}
