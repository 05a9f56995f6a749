//! A group of inner joins as scans and the keys that they share, and the way back to a plan.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::{JoinType, NullEquality, internal_datafusion_err};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;

use super::{JoinTree, Plan, ScanSet};
use crate::scan::exec::LanceScanExec;

/// The search takes three times as long with each further scan.
const MAX_SCANS: usize = 10;

/// An output column of one of the scans.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ScanColumn {
    pub(super) scan: usize,
    pub(super) index: usize,
}

impl ScanColumn {
    pub(super) fn is_in(&self, scans: ScanSet) -> bool {
        scans & (1 << self.scan) != 0
    }
}

#[derive(Default)]
pub(super) struct JoinGraph {
    pub(super) scans: Vec<LanceScanExec>,
    /// Each is a set of columns that are equal in every row of the result, at most one a scan.
    pub(super) keys: Vec<BTreeSet<ScanColumn>>,
    output: Vec<(ScanColumn, String)>,
}

impl JoinGraph {
    /// The graph of the joins from `plan` down, and their present tree.
    pub(super) fn of(plan: &Plan) -> Option<(Self, JoinTree)> {
        plan.downcast_ref::<HashJoinExec>()?;
        let mut graph = Self::default();
        let (tree, columns) = graph.add(plan)?;
        let schema = plan.schema();
        let names = schema.fields().iter().map(|field| field.name().clone());
        graph.output = columns.into_iter().zip(names).collect();
        // Two equal columns of one scan are a condition that no join between scans would check.
        let is_plain = (graph.keys.iter())
            .all(|key| BTreeSet::from_iter(key.iter().map(|one| one.scan)).len() == key.len());
        (is_plain && graph.scans.len() > 2).then_some((graph, tree))
    }

    /// Returns the tree of `plan` and its output columns.
    fn add(&mut self, plan: &Plan) -> Option<(JoinTree, Vec<ScanColumn>)> {
        let find = |columns: &[ScanColumn], expr: &Arc<dyn PhysicalExpr>| {
            columns.get(expr.downcast_ref::<Column>()?.index()).copied()
        };
        if let Some(found) = plan.downcast_ref::<LanceScanExec>() {
            let scan = Some(self.scans.len()).filter(|count| *count < MAX_SCANS)?;
            self.scans.push(found.clone());
            let columns = (0..plan.schema().fields().len()).map(|index| ScanColumn { scan, index });
            return Some((JoinTree::Scan(scan), columns.collect()));
        }
        if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            let (tree, columns) = self.add(projection.input())?;
            let kept = (projection.expr().iter()).map(|item| find(&columns, &item.expr));
            return Some((tree, kept.collect::<Option<_>>()?));
        }
        let join = plan.downcast_ref::<HashJoinExec>().filter(|join| {
            *join.join_type() == JoinType::Inner
                && join.null_equality() == NullEquality::NullEqualsNothing
                && join.filter().is_none()
                && !join.contains_projection()
                && plan.fetch().is_none()
        })?;
        let (build, left) = self.add(join.left())?;
        let (probe, right) = self.add(join.right())?;
        for (a, b) in join.on() {
            let mut key = BTreeSet::from([find(&left, a)?, find(&right, b)?]);
            let linked = (self.keys).extract_if(.., |other| !other.is_disjoint(&key));
            key.extend(Vec::from_iter(linked.flatten()));
            self.keys.push(key);
        }
        let tree = JoinTree::Join(Box::new(build), Box::new(probe));
        Some((tree, [left, right].concat()))
    }

    /// The keys that join `a` with `b`, by their position.
    pub(super) fn keys_between(&self, a: ScanSet, b: ScanSet) -> impl Iterator<Item = usize> {
        (0..self.keys.len()).filter(move |key| {
            let is_in = |scans| self.keys[*key].iter().any(|column| column.is_in(scans));
            is_in(a) && is_in(b)
        })
    }

    /// The joins of `tree`, with the output that the graph was made from.
    pub(super) fn plan(
        &self,
        tree: &JoinTree,
        mode: &dyn Fn(ScanSet, ScanSet) -> PartitionMode,
    ) -> Result<Plan> {
        self.join(tree, mode)?.project(self.output.iter().cloned())
    }

    fn join(
        &self,
        tree: &JoinTree,
        mode: &dyn Fn(ScanSet, ScanSet) -> PartitionMode,
    ) -> Result<Joined> {
        let (build, probe) = match tree {
            JoinTree::Join(build, probe) => (build, probe),
            &JoinTree::Scan(scan) => {
                let plan: Plan = Arc::new(self.scans[scan].clone());
                let indexes = 0..plan.schema().fields().len();
                let columns = indexes.map(|index| ScanColumn { scan, index }).collect();
                return Ok(Joined { plan, columns });
            }
        };
        let (left, right) = (self.join(build, mode)?, self.join(probe, mode)?);
        let (build, probe) = (build.scans(), probe.scans());
        let mut on = Vec::new();
        for key in self.keys_between(build, probe) {
            let (a, b) = (self.key_column(key, build), self.key_column(key, probe));
            on.push((left.expr(a)?, right.expr(b)?));
        }
        let join = HashJoinExecBuilder::new(left.plan, right.plan, on, JoinType::Inner);
        let joined = Joined {
            plan: join.with_partition_mode(mode(build, probe)).build_exec()?,
            columns: [left.columns, right.columns].concat(),
        };

        let scans = build | probe;
        let later_keys = self.keys_between(scans, !scans);
        let mut needed =
            BTreeSet::from_iter(later_keys.flat_map(|key| self.key_column(key, scans)));
        let output = self.output.iter().map(|(column, _)| *column);
        needed.extend(output.filter(|column| column.is_in(scans)));
        let schema = joined.plan.schema();
        let all = joined.columns.iter().zip(schema.fields());
        let kept = all.filter(|(column, _)| needed.contains(column));
        let (columns, names): (Vec<_>, Vec<_>) =
            (kept.map(|(column, field)| (*column, field.name().clone()))).unzip();
        Ok(Joined {
            plan: joined.project(columns.iter().copied().zip(names))?,
            columns,
        })
    }

    /// Any of the key's columns would do. That of the largest scan gains most from a join's filter.
    fn key_column(&self, key: usize, scans: ScanSet) -> Option<ScanColumn> {
        let columns = self.keys[key].iter().filter(|column| column.is_in(scans));
        (columns.copied()).max_by_key(|column| self.scans[column.scan].plan().access.rows())
    }
}

struct Joined {
    plan: Plan,
    columns: Vec<ScanColumn>,
}

impl Joined {
    fn expr(&self, column: Option<ScanColumn>) -> Result<Arc<dyn PhysicalExpr>> {
        let index = self.columns.iter().position(|own| Some(*own) == column);
        let index = index.ok_or_else(|| internal_datafusion_err!("a join has lost {column:?}"))?;
        let schema = self.plan.schema();
        Ok(Arc::new(Column::new(schema.field(index).name(), index)))
    }

    fn project(&self, columns: impl Iterator<Item = (ScanColumn, String)>) -> Result<Plan> {
        let exprs = columns.map(|(column, name)| Ok((self.expr(Some(column))?, name)));
        let exprs = exprs.collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(ProjectionExec::try_new(
            exprs,
            Arc::clone(&self.plan),
        )?))
    }
}
