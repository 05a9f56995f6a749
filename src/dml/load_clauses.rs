//! The clauses of INSERT and MERGE that sqlparser has no place for.
//!
//! They travel in the syntax tree as optimizer hints, which no text can give because comments are
//! dropped before parsing. The condition of REPLACE WHERE takes the place of `PARTITION (..)`, so that
//! whatever visits the statement's expressions finds it. DataFusion refuses an INSERT with either.

use datafusion::common::{Result, plan_err};
use datafusion::sql::parser::Statement as DataFusionStatement;
use datafusion::sql::sqlparser::ast::{
    Expr, Insert, OptimizerHint, OptimizerHintStyle, SetExpr, Statement,
};

pub(crate) const BY_NAME: &str = "BY NAME";
pub(crate) const REPLACE_WHERE: &str = "REPLACE WHERE";
pub(crate) const SCHEMA_EVOLUTION: &str = "WITH SCHEMA EVOLUTION";

#[derive(Default)]
pub(crate) struct LoadClauses {
    pub(crate) by_name: bool,
    pub(crate) evolves_schema: bool,
    /// The condition of REPLACE WHERE.
    pub(crate) replaced: Option<Expr>,
}

impl LoadClauses {
    /// Puts the clauses into the `statement` that they were parsed from.
    pub(crate) fn attach_to(self, statement: &mut DataFusionStatement) -> Result<()> {
        match statement {
            DataFusionStatement::Explain(explain) => self.attach_to(&mut explain.statement),
            DataFusionStatement::Statement(statement) => self.attach(statement),
            _ if self.by_name || self.evolves_schema || self.replaced.is_some() => {
                plan_err!("the clauses of an INSERT cannot be used here")
            }
            _ => Ok(()),
        }
    }

    fn attach(self, statement: &mut Statement) -> Result<()> {
        let given = [
            (self.by_name, BY_NAME),
            (self.replaced.is_some(), REPLACE_WHERE),
            (self.evolves_schema, SCHEMA_EVOLUTION),
        ];
        let mut names = given.iter().filter(|(is_given, _)| *is_given);
        let hints = names.clone().map(|(_, name)| OptimizerHint {
            prefix: String::new(),
            text: (*name).to_owned(),
            style: OptimizerHintStyle::MultiLine,
        });
        let Some((_, first)) = names.next() else {
            return Ok(());
        };
        match statement {
            Statement::Insert(insert) if insert.partitioned.is_some() => {
                return plan_err!("PARTITION (..) is not supported; use REPLACE WHERE");
            }
            Statement::Insert(insert) => {
                insert.optimizer_hints.extend(hints);
                insert.partitioned = self.replaced.map(|condition| vec![condition]);
            }
            Statement::Merge(merge) => merge.optimizer_hints.extend(hints),
            Statement::Query(query) => match &mut *query.body {
                SetExpr::Insert(inner) | SetExpr::Merge(inner) => return self.attach(inner),
                _ => return plan_err!("{first} cannot be used here"),
            },
            Statement::Prepare { .. } => {
                return plan_err!("a statement that has {first} cannot be prepared");
            }
            _ => return plan_err!("{first} cannot be used here"),
        }
        Ok(())
    }

    /// Takes the clauses out, which leaves an INSERT that DataFusion can plan.
    pub(super) fn detach(insert: &mut Insert) -> Self {
        let hints = std::mem::take(&mut insert.optimizer_hints);
        let replaced = insert.partitioned.take_if(|_| has(&hints, REPLACE_WHERE));
        Self {
            by_name: has(&hints, BY_NAME),
            evolves_schema: has(&hints, SCHEMA_EVOLUTION),
            replaced: replaced.and_then(|mut conditions| conditions.pop()),
        }
    }

    /// The clauses that `statement` has been given.
    pub(crate) fn names(statement: &Statement) -> Vec<&str> {
        let hints = match statement {
            Statement::Insert(insert) => insert.optimizer_hints.as_slice(),
            Statement::Merge(merge) => merge.optimizer_hints.as_slice(),
            Statement::Query(query)
                if let SetExpr::Insert(inner) | SetExpr::Merge(inner) = &*query.body =>
            {
                return Self::names(inner);
            }
            _ => &[],
        };
        hints.iter().map(|hint| hint.text.as_str()).collect()
    }
}

pub(super) fn has(hints: &[OptimizerHint], clause: &str) -> bool {
    hints.iter().any(|hint| hint.text == clause)
}
