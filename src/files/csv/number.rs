//! Parses numbers in their regional spellings, and rejects codes that only look like numbers.

/// A float holds this many digits and their power of ten exactly, so one division rounds rightly.
const MAX_PLAIN_BYTES: usize = 15;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::files) enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    pub(super) const ALL: [Self; 2] = [Self::Point, Self::Comma];

    /// The decimal mark, and the one that may then group thousands.
    fn characters(self) -> (char, char) {
        match self {
            Self::Point => ('.', ','),
            Self::Comma => (',', '.'),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Number {
    Integer(i64),
    Float(f64),
}

impl Number {
    pub(super) fn as_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

/// `None` for text that would lose information as a number: `01234`, `+4930123456`, twenty digits.
#[inline]
pub(super) fn parse(text: &str, mark: DecimalMark) -> Option<Number> {
    parse_plain(text, mark).or_else(|| parse_any(text, mark))
}

/// The usual spelling, such as `-17.25`, in one pass. `None` leaves the text to [`parse_any`].
fn parse_plain(text: &str, mark: DecimalMark) -> Option<Number> {
    let unsigned = text.strip_prefix('-').unwrap_or(text).as_bytes();
    if unsigned.len() > MAX_PLAIN_BYTES || matches!(unsigned, [] | [b'0', b'0'..=b'9', ..]) {
        return None;
    }
    let (mut digits, mut decimals) = (0_i64, 0);
    for (at, byte) in unsigned.iter().enumerate() {
        let rest = unsigned.len() - at - 1;
        if byte.is_ascii_digit() {
            digits = digits * 10 + i64::from(byte - b'0');
        } else if char::from(*byte) == mark.characters().0 && decimals == 0 && at > 0 && rest > 0 {
            decimals = rest as u32;
        } else {
            return None;
        }
    }
    let sign = if unsigned.len() < text.len() { -1 } else { 1 };
    Some(match decimals {
        0 => Number::Integer(sign * digits),
        _ => Number::Float(digits as f64 / (sign * 10_i64.pow(decimals)) as f64),
    })
}

fn parse_any(text: &str, mark: DecimalMark) -> Option<Number> {
    // Accountants write a negative amount as `(17.25)` or `17.25-`.
    let in_brackets = text.strip_prefix('(').and_then(|t| t.strip_suffix(')'));
    match in_brackets.or(text.strip_suffix('-')) {
        Some(amount) if amount.starts_with(|c: char| c.is_ascii_digit()) => {
            match parse_signed(amount, mark)? {
                Number::Float(amount) => Some(Number::Float(-amount)),
                // `(1)` is as likely a footnote, and `1-` a grade.
                Number::Integer(_) => None,
            }
        }
        _ => parse_signed(text, mark),
    }
}

/// The number as Arrow's casts read it, with all its digits.
pub(super) fn canonical(text: &str, mark: DecimalMark) -> Option<String> {
    Some(match parse(text, mark)? {
        Number::Integer(value) => value.to_string(),
        // An exponent, NaN or infinity.
        Number::Float(value) if text.contains(char::is_alphabetic) => value.to_string(),
        Number::Float(value) => {
            let (decimal, _) = mark.characters();
            let sign = if value.is_sign_negative() { "-" } else { "" };
            let digits = text.chars().filter(|c| c.is_ascii_digit() || *c == decimal);
            let digits = digits.map(|c| if c == decimal { '.' } else { c });
            sign.chars().chain(digits).collect()
        }
    })
}

fn parse_signed(text: &str, mark: DecimalMark) -> Option<Number> {
    let unsigned = text.strip_prefix(['-', '\u{2212}', '+']).unwrap_or(text);
    let is_negative = unsigned.len() < text.len() && !text.starts_with('+');
    if let [b'0', b'0'..=b'9', ..] = unsigned.as_bytes() {
        return None;
    }
    if is_digits(unsigned) && !text.starts_with('\u{2212}') {
        let is_phone_number = text.starts_with('+') && unsigned.len() > 7;
        let integer = text.parse().ok().filter(|_| !is_phone_number);
        return integer.map(Number::Integer);
    }
    let signed = |value: f64| Number::Float(if is_negative { -value } else { value });
    if ["nan", "inf", "infinity"]
        .iter()
        .any(|word| unsigned.eq_ignore_ascii_case(word))
    {
        return unsigned.parse().ok().map(signed);
    }

    let (decimal, grouping) = mark.characters();
    let (mantissa, exponent) =
        unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = match mantissa.split_once(decimal) {
        Some((whole, fraction)) => (whole, Some(fraction)),
        None => (mantissa, None),
    };
    // `12E5` is a product code; a program writes `1.2E6` or `1e+06`.
    let is_code = fraction.is_none() && !exponent.is_empty() && !exponent.contains(['+', '-']);
    if is_code || !fraction.is_none_or(is_digits) {
        return None;
    }
    if mark == DecimalMark::Point && (is_digits(whole) || whole.is_empty()) && fraction.is_some() {
        return finite(unsigned).map(signed);
    }
    let whole = match whole {
        "" if fraction.is_some() => "0".to_owned(),
        _ => without_grouping(whole, grouping)?,
    };
    if fraction.is_none() && exponent.is_empty() {
        let magnitude: i64 = whole.parse().ok()?;
        return Some(Number::Integer(if is_negative {
            -magnitude
        } else {
            magnitude
        }));
    }
    finite(&format!("{whole}.{}{exponent}", fraction.unwrap_or("0"))).map(signed)
}

fn finite(text: &str) -> Option<f64> {
    text.parse().ok().filter(|value: &f64| value.is_finite())
}

/// The digits of `1,234,567` or `1 234 567`: groups of three, with one separator throughout.
fn without_grouping(whole: &str, grouping: char) -> Option<String> {
    let Some(separator) = whole.chars().find(|c| !c.is_ascii_digit()) else {
        return is_digits(whole).then(|| whole.to_owned());
    };
    let separators = [grouping, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];
    let mut groups = whole.split(separator);
    let first = groups.next()?;
    let is_grouped = separators.contains(&separator)
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3 && is_digits(group));
    is_grouped.then(|| whole.replace(separator, ""))
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_plain_spelling_reads_as_any_other() {
        let (mut random, mut plain) = (StdRng::seed_from_u64(1), 0);
        let letters = b"00123456789123456789.,-";
        for _ in 0..50_000 {
            let text: String = (0..random.random_range(0..18))
                .map(|_| char::from(letters[random.random_range(0..letters.len())]))
                .collect();
            for mark in DecimalMark::ALL {
                plain += usize::from(parse_plain(&text, mark).is_some());
                let [quick, full] = [parse(&text, mark), parse_any(&text, mark)];
                assert_eq!(format!("{quick:?}"), format!("{full:?}"), "{text}");
            }
        }
        assert!(plain > 10_000);
    }
}
