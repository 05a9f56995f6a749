//! Takes the system columns that were added to a `FROM` clause out of its wildcards.

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{
    ExceptSelectItem, ExcludeSelectItem, Ident, JoinOperator, Select, SelectItem,
    SelectItemQualifiedWildcardKind as Qualifier, TableWithJoins, WildcardAdditionalOptions,
};

use super::scopes::{Relation, constraints, operators, system_column, using};
use crate::sql::expressions;
use crate::table::SystemColumn;

pub(super) fn hide(state: &SessionState, select: &mut Select, relations: &[Relation]) {
    let visible = visible(&select.from, relations);
    let keys = select.from.iter().flat_map(constraints).flat_map(using);
    let keys: Vec<_> = keys.map(|key| system_column(state, key)).collect();
    let fold = |ident: &Ident| expressions::name(state, ident.clone());

    for mut item in std::mem::take(&mut select.projection) {
        match &mut item {
            SelectItem::Wildcard(options) => {
                // `* EXCEPT (c)` is ambiguous if two relations have a `c`. `a.*, b.*` is not.
                let names = visible.iter().map(|relation| relation.name.clone());
                if let Some(names) = names.collect::<Option<Vec<_>>>()
                    && visible.len() > 1
                    && keys.is_empty()
                    && *options == WildcardAdditionalOptions::default()
                {
                    for (name, relation) in names.into_iter().zip(&visible) {
                        let mut options = options.clone();
                        except(&mut options, &relation.added);
                        let name = Qualifier::ObjectName(vec![name].into());
                        (select.projection).push(SelectItem::QualifiedWildcard(name, options));
                    }
                    continue;
                }
                // As for any column that USING names, `*` has it once.
                let added = visible.iter().flat_map(|it| it.added.iter().copied());
                let hidden = added.filter(|column| !keys.contains(&Some(*column)));
                except(options, &hidden.collect::<Vec<_>>());
            }
            SelectItem::QualifiedWildcard(Qualifier::ObjectName(name), options) => {
                let name = name.0.last().and_then(|part| part.as_ident()).map(fold);
                for relation in &visible {
                    if relation.name.as_ref().map(fold) == name {
                        except(options, &relation.added);
                    }
                }
            }
            _ => {}
        }
        select.projection.push(item);
    }
}

/// The relations whose columns the joins of `from` give. Only its outermost joins are followed: if a
/// nested one drops a side, a wildcard over that side fails to plan.
fn visible<'a>(from: &[TableWithJoins], relations: &'a [Relation]) -> Vec<&'a Relation> {
    let is_flat = |from: &TableWithJoins| operators(from).len() == from.joins.len();
    let count: usize = from.iter().map(|from| from.joins.len() + 1).sum();
    if !from.iter().all(is_flat) || count != relations.len() {
        return relations.iter().collect();
    }
    let (mut all, mut relations) = (Vec::new(), relations.iter());
    for from in from {
        let mut joined = Vec::from_iter(relations.next());
        for (join, right) in from.joins.iter().zip(&mut relations) {
            match join.join_operator {
                JoinOperator::LeftSemi(_) | JoinOperator::LeftAnti(_) => {}
                JoinOperator::RightSemi(_) | JoinOperator::RightAnti(_) => joined = vec![right],
                _ => joined.push(right),
            }
        }
        all.extend(joined);
    }
    all
}

/// Adds `columns` to the wildcard's `EXCEPT`, unless it leaves them out already.
fn except(options: &mut WildcardAdditionalOptions, columns: &[SystemColumn]) {
    let excluded = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let excluded = excluded.iter().filter_map(|name| name.0.last()?.as_ident());
    let mut names = Vec::new();
    if let Some(given) = options.opt_except.take() {
        names.push(given.first_element);
        names.extend(given.additional_elements);
    }
    for column in columns {
        let is_column = |name: &Ident| name.value == column.name();
        if !names.iter().any(is_column) && !excluded.clone().any(is_column) {
            names.push(Ident::new(column.name()));
        }
    }
    let mut names = names.into_iter();
    options.opt_except = names.next().map(|first_element| ExceptSelectItem {
        first_element,
        additional_elements: names.collect(),
    });
}
