//! The `WITH (key = value, ..)` list of a statement. Each key is taken once, and one that nothing
//! takes is an error.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::sql::sqlparser::parser::ParserError;

#[derive(Clone, Default)]
pub(crate) struct StatementOptions {
    values: BTreeMap<String, String>,
    /// The keys asked for so far, which the error for an unknown one lists.
    known: Vec<&'static str>,
}

impl StatementOptions {
    pub(crate) fn new(pairs: Vec<(String, String)>) -> Result<Self, ParserError> {
        let mut options = Self::default();
        for (key, value) in pairs {
            if options.values.insert(key.clone(), value).is_some() {
                return Err(ParserError::ParserError(format!(
                    "option {key} is given twice"
                )));
            }
        }
        Ok(options)
    }

    pub(crate) fn text(&mut self, key: &'static str) -> Option<String> {
        self.known.push(key);
        self.values.remove(key)
    }

    pub(crate) fn flag(&mut self, key: &'static str) -> Result<Option<bool>> {
        let parse = |text: String| {
            let flag = text.to_ascii_lowercase().parse();
            flag.map_err(|_| {
                plan_datafusion_err!("option {key} must be true or false, not '{text}'")
            })
        };
        self.text(key).map(parse).transpose()
    }

    pub(crate) fn number<T>(
        &mut self,
        key: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + Display,
    {
        let parse = |text: String| match text.parse() {
            Ok(number) if range.contains(&number) => Ok(number),
            _ => {
                let (low, high) = (range.start(), range.end());
                plan_err!("option {key} must be a number from {low} to {high}, not '{text}'")
            }
        };
        self.text(key).map(parse).transpose()
    }

    /// Refuses any option that was not taken.
    pub(crate) fn finish(self, statement: &str) -> Result<()> {
        match self.values.keys().next() {
            None => Ok(()),
            Some(key) if self.known.is_empty() => plan_err!("{statement} has no option {key}"),
            Some(key) => {
                plan_err!(
                    "{statement} has no option {key}; it has {}",
                    self.known.join(", ")
                )
            }
        }
    }

    /// The options that were not taken, for a module that checks them itself.
    pub(crate) fn into_map(self) -> HashMap<String, String> {
        self.values.into_iter().collect()
    }
}
