//! What the shell adds after a statement whose effect ends with the session.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

/// Enough for a statement's first words, with comments before them.
const PREFIX_BYTES: usize = 4096;

/// The note for `sql`, which has run.
pub(crate) fn after(sql: &str) -> Option<&'static str> {
    let (prefix, mut tokens) = (
        sql.get(..sql.floor_char_boundary(PREFIX_BYTES))?,
        Vec::new(),
    );
    // The prefix may end inside a token.
    let _ = Tokenizer::new(&GenericDialect, prefix).tokenize_with_location_into_buf(&mut tokens);
    let words = tokens.iter().filter_map(|token| match &token.token {
        Token::Word(word) => Some(word.keyword),
        _ => None,
    });
    let words = words.filter(|word| !matches!(word, Keyword::OR | Keyword::REPLACE));
    match Vec::from_iter(words.take(3))[..] {
        [Keyword::CREATE, Keyword::VIEW, ..] => {
            Some("the view lasts until this session ends; CREATE PERSISTENT VIEW stores one")
        }
        [
            Keyword::CREATE,
            Keyword::TEMP | Keyword::TEMPORARY,
            Keyword::VIEW,
        ] => Some("the view lasts until this session ends"),
        [
            Keyword::CREATE,
            Keyword::TEMP | Keyword::TEMPORARY,
            Keyword::TABLE,
        ] => Some("the table lasts until this session ends"),
        _ => None,
    }
}
