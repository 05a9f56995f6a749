//! What Tab offers: tables, their columns, keywords and functions, or paths inside quotes.

use std::collections::BTreeSet;
use std::time::Duration;

use datafusion::common::utils::quote_identifier;
use datafusion::prelude::SessionContext;
use rustyline::Context;
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use tokio::runtime::Handle;

/// Keeps Tab responsive when the tables are in a remote store.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// While the statement names no table, the columns of this many are offered.
const MAX_TABLES_TO_OPEN: usize = 20;

const BEFORE_TABLE: &str = "from join into table update describe optimize vacuum truncate \\d";
const KEYWORDS: &str = "alter analyze between case column copy create cross default delete desc \
    describe distinct drop else except exists explain external from full group having index \
    indexes inner insert intersect into join left like limit location matched merge null offset \
    optimize options order outer overwrite partitioned primary replace restore right select show \
    stored table tables then timestamp truncate union update using vacuum values version view \
    when where with zorder";

pub(super) struct SqlHelper {
    ctx: SessionContext,
    runtime: Handle,
    paths: FilenameCompleter,
}

impl SqlHelper {
    pub(super) fn new(ctx: SessionContext, runtime: Handle) -> Self {
        let paths = FilenameCompleter::new();
        Self {
            ctx,
            runtime,
            paths,
        }
    }

    /// The default schema's tables, or with `columns_for` a statement, its tables' columns too.
    async fn names(&self, columns_for: Option<&str>) -> Option<Vec<String>> {
        let defaults = self.ctx.copied_config().options().catalog.clone();
        let catalog = self.ctx.catalog(&defaults.default_catalog)?;
        let schema = catalog.schema(&defaults.default_schema)?;
        let mut names = schema.table_names();
        if let Some(statement) = columns_for {
            let words: Vec<_> = statement.split(|c| !is_word(c)).collect();
            let is_named = |table: &String| words.iter().any(|w| w.eq_ignore_ascii_case(table));
            let mut tables = names.clone();
            if tables.iter().any(is_named) {
                tables.retain(is_named);
            }
            for table in tables.iter().take(MAX_TABLES_TO_OPEN) {
                if let Ok(Some(table)) = schema.table(table).await {
                    names.extend(table.schema().fields().iter().map(|f| f.name().clone()));
                }
            }
        }
        Some(names)
    }

    /// Keywords in the case that `typed` has, and functions.
    fn language(&self, typed: &str) -> Vec<String> {
        let state = self.ctx.state();
        let in_case = |keyword: &str| match typed.contains(char::is_uppercase) {
            true => keyword.to_uppercase(),
            false => keyword.to_owned(),
        };
        let keywords = KEYWORDS.split_whitespace().map(in_case);
        let keywords: Vec<_> = keywords.filter(|word| continues(word, typed)).collect();
        if !keywords.is_empty() {
            return keywords;
        }
        let functions = (state.scalar_functions().keys()).chain(state.aggregate_functions().keys());
        functions.filter(|f| continues(f, typed)).cloned().collect()
    }
}

impl Completer for SqlHelper {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        position: usize,
        _context: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        let before = &line[..position];
        if before.matches('\'').count() % 2 == 1 || before.starts_with("\\i ") {
            return self.paths.complete_path(line, position);
        }
        let word_start = before.trim_end_matches(is_word).len();
        let typed = &before[word_start..];
        let is_quoted = before[..word_start].matches('"').count() % 2 == 1;
        let start = word_start - usize::from(is_quoted && before[..word_start].ends_with('"'));

        let previous = before[..start].split_whitespace().next_back();
        let wants_table = previous.is_some_and(|previous| {
            (BEFORE_TABLE.split(' ')).any(|word| word.eq_ignore_ascii_case(previous))
        });
        let names = self.runtime.block_on(async {
            let names = self.names((!wants_table).then_some(line));
            tokio::time::timeout(LOOKUP_TIMEOUT, names).await
        });
        let mut offers: BTreeSet<_> = (names.into_iter().flatten().flatten())
            // Control characters would reach the terminal, and no statement starts with a name.
            .filter(|name| !name.contains(char::is_control) && previous.is_some())
            .filter(|name| continues(name, typed))
            .map(|name| quote_identifier(&name).into_owned())
            .collect();
        if offers.is_empty() && !typed.is_empty() && !wants_table {
            offers.extend(self.language(typed));
        }
        let pairs = offers.into_iter().map(|offer| Pair {
            display: offer.clone(),
            replacement: offer,
        });
        Ok((start, pairs.collect()))
    }
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn continues(word: &str, typed: &str) -> bool {
    word.to_lowercase().starts_with(&typed.to_lowercase())
}
