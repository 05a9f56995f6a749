//! Cuts text into statements at each `;` that is outside quotes and comments.
//!
//! It takes a line at a time, so that a script on a pipe runs as it arrives.

/// A statement without its `;`, or a backslash command.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Statement {
    pub(crate) text: String,
    /// The line of the input on which `text` starts.
    pub(crate) line: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Splitter {
    pending: Option<Statement>,
    inside: Inside,
    lines: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Inside {
    #[default]
    Code,
    /// Lasts until `end`. A doubled quote counts as closing and reopening, which splits alike.
    Quote {
        end: String,
        backslashes: bool,
    },
    Comment {
        depth: usize,
    },
}

impl Splitter {
    /// The statements that `line` completes.
    pub(crate) fn push_line(&mut self, line: &str) -> Vec<Statement> {
        self.lines += 1;
        let mut complete = Vec::new();
        let mut rest = line;
        while !rest.is_empty() {
            let is_code = self.inside == Inside::Code;
            if is_code && let Some(after) = rest.strip_prefix(';') {
                complete.extend(self.pending.take());
                rest = after;
                continue;
            }
            if is_code && self.pending.is_none() && rest.starts_with('\\') {
                let (text, line) = (rest.trim_end().to_owned(), self.lines);
                complete.push(Statement { text, line });
                break;
            }
            let (token, after) = rest.split_at(self.take_token(rest));
            let is_filler = token.trim().is_empty() || token.starts_with("--") || token == "/*";
            if is_code && !is_filler && self.pending.is_none() {
                let (text, line) = (String::new(), self.lines);
                self.pending = Some(Statement { text, line });
            }
            if let Some(pending) = &mut self.pending {
                pending.text.push_str(token);
            }
            rest = after;
        }
        complete
    }

    /// Whether the text so far ends between statements.
    pub(crate) fn is_complete(&self) -> bool {
        self.pending.is_none() && self.inside == Inside::Code
    }

    /// The last statement, which needs no `;`.
    pub(crate) fn finish(self) -> Option<Statement> {
        // Pass an unclosed comment on, so that the parser reports it.
        let is_in_comment = matches!(self.inside, Inside::Comment { .. });
        let (text, line) = ("/*".to_owned(), self.lines);
        (self.pending).or(is_in_comment.then_some(Statement { text, line }))
    }

    /// The length of the token that `text` starts with, moving into or out of quotes and comments.
    fn take_token(&mut self, text: &str) -> usize {
        let characters = |count| text.chars().take(count).map(char::len_utf8).sum();
        let (length, inside) = match &self.inside {
            Inside::Quote { backslashes, .. } if *backslashes && text.starts_with('\\') => {
                return characters(2);
            }
            Inside::Quote { backslashes, .. } if *backslashes && text.starts_with("''") => {
                return 2;
            }
            Inside::Quote { end, .. } if text.starts_with(end) => (end.len(), Inside::Code),
            Inside::Comment { depth: 1 } if text.starts_with("*/") => (2, Inside::Code),
            Inside::Comment { depth } if text.starts_with("*/") => {
                (2, Inside::Comment { depth: depth - 1 })
            }
            Inside::Comment { depth } if text.starts_with("/*") => {
                (2, Inside::Comment { depth: depth + 1 })
            }
            Inside::Quote { .. } | Inside::Comment { .. } => {
                let first: usize = characters(1);
                let may_matter = |byte: u8| b"'\"`$\\*/".contains(&byte);
                let plain = text.bytes().skip(first).position(may_matter);
                return plain.map_or(text.len(), |plain| first + plain);
            }
            Inside::Code => code_token(text),
        };
        self.inside = inside;
        length
    }
}

fn code_token(text: &str) -> (usize, Inside) {
    let word_length = |text: &str, also: char| {
        let is_word = |c: char| c.is_alphanumeric() || c == '_' || c == also;
        text.find(|c| !is_word(c)).unwrap_or(text.len())
    };
    let quote = |length: usize, end: &str, backslashes| {
        let end = end.to_owned();
        (length, Inside::Quote { end, backslashes })
    };
    match text.as_bytes() {
        [b'-', b'-', ..] => (text.len(), Inside::Code),
        [b'/', b'*', ..] => (2, Inside::Comment { depth: 1 }),
        [b'\'' | b'"' | b'`', ..] => quote(1, &text[..1], false),
        [b'e' | b'E', b'\'', ..] => quote(2, "'", true),
        [b'$', ..] => {
            let tag = word_length(&text[1..], '_');
            match text[1 + tag..].starts_with('$') {
                true => quote(tag + 2, &text[..tag + 2], false),
                false => (tag + 1, Inside::Code),
            }
        }
        _ => {
            let first = text.chars().next().map_or(0, char::len_utf8);
            (word_length(text, '$').max(first), Inside::Code)
        }
    }
}
