//! Dates and timestamps in their common spellings.

use chrono::{FixedOffset, Month, NaiveDate, NaiveDateTime, NaiveTime};

use super::number::is_digits;

/// How to read `03/04/2024`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::files) enum DateOrder {
    DayFirst,
    MonthFirst,
}

impl DateOrder {
    pub(super) const ALL: [Self; 2] = [Self::DayFirst, Self::MonthFirst];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct ParsedDate {
    /// In UTC if the text has a zone.
    pub(super) at: NaiveDateTime,
    pub(super) has_time: bool,
    pub(super) has_zone: bool,
    /// The year had two digits, and was taken to lie in 1969 to 2068.
    pub(super) has_short_year: bool,
}

/// The date as Arrow's casts read it.
pub(super) fn canonical(text: &str, order: DateOrder) -> Option<String> {
    let parsed = parse(text, order)?;
    let format = match (parsed.has_time, parsed.has_zone) {
        (false, _) => "%Y-%m-%d",
        (true, false) => "%Y-%m-%dT%H:%M:%S%.f",
        (true, true) => "%Y-%m-%dT%H:%M:%S%.fZ",
    };
    Some(parsed.at.format(format).to_string())
}

pub(super) fn parse(text: &str, order: DateOrder) -> Option<ParsedDate> {
    if let Some(date) = parse_iso_date(text) {
        return Some(ParsedDate {
            at: date.into(),
            has_time: false,
            has_zone: false,
            has_short_year: false,
        });
    }
    if !(6..64).contains(&text.len()) {
        return None;
    }
    let (date, time) = match text.find(':') {
        Some(colon) => {
            let before_hour = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit());
            let date = before_hour.strip_suffix([' ', 'T'])?;
            (date, Some(&text[before_hour.len()..]))
        }
        None => (text, None),
    };
    let (date, has_short_year) = parse_date(date.trim_end_matches([' ', ',']), order)?;
    let (clock, zone) = match time {
        Some(time) => parse_time(time)?,
        None => (NaiveTime::MIN, None),
    };
    let local = date.and_time(clock);
    Some(ParsedDate {
        at: zone.map_or(Some(local), |zone| local.checked_sub_offset(zone))?,
        has_time: time.is_some(),
        has_zone: zone.is_some(),
        has_short_year,
    })
}

/// The usual spelling, `2024-03-04`, which needs no search for its parts.
fn parse_iso_date(text: &str) -> Option<NaiveDate> {
    let bytes @ [_, _, _, _, b'-', _, _, b'-', _, _] = text.as_bytes() else {
        return None;
    };
    let number = |digits: &[u8]| {
        (digits.iter()).try_fold(0, |n, digit| {
            Some(n * 10 + char::from(*digit).to_digit(10)?)
        })
    };
    let year = number(&bytes[..4])?.cast_signed();
    NaiveDate::from_ymd_opt(year, number(&bytes[5..7])?, number(&bytes[8..])?)
}

fn parse_date(text: &str, order: DateOrder) -> Option<(NaiveDate, bool)> {
    if let Some(date) = parse_iso_date(text) {
        return Some((date, false));
    }
    let mut parts = text
        .split([' ', '-', '/', '.', ','])
        .filter(|p| !p.is_empty());
    let (a, b, c) = (parts.next()?, parts.next()?, parts.next()?);
    if parts.next().is_some() {
        return None;
    }
    let named = |part: &str| {
        let part = if part.eq_ignore_ascii_case("sept") {
            "sep"
        } else {
            part
        };
        Some(part.parse::<Month>().ok()?.number_from_month())
    };
    let (year, month, day) = match (named(a), named(b)) {
        (Some(month), _) => (c, month, b),
        (_, Some(month)) if a.len() == 4 && is_digits(a) => (a, month, c),
        (_, Some(month)) => (c, month, a),
        (None, None) => {
            let separator = text.chars().find(|c| !c.is_ascii_digit())?;
            // `1.2.10` is a version, and `12 34 56` or `12-34-56` a code.
            let is_loose = c.len() == 2 && separator != '/' && a.len() + b.len() < 4;
            if !"-/.".contains(separator) || text.matches(separator).count() != 2 || is_loose {
                return None;
            }
            match order {
                _ if a.len() == 4 => (a, small_number(b)?, c),
                DateOrder::DayFirst => (c, small_number(b)?, a),
                DateOrder::MonthFirst => (c, small_number(a)?, b),
            }
        }
    };
    let ordinals = ["st", "nd", "rd", "th"].iter();
    let day = (ordinals.filter_map(|end| day.strip_suffix(end)).next()).unwrap_or(day);
    let full_year = match (year.len(), year.parse::<i32>().ok()?) {
        (4, year) => year,
        (2, year @ 0..69) => 2000 + year,
        (2, year) => 1900 + year,
        _ => return None,
    };
    let date = NaiveDate::from_ymd_opt(full_year, month, small_number(day)?)?;
    Some((date, year.len() == 2))
}

/// `9:05`, `09:05:30.25`, `9:05 PM`, and any of them before `Z`, `UTC` or an offset.
fn parse_time(text: &str) -> Option<(NaiveTime, Option<FixedOffset>)> {
    let is_clock = |c: char| c.is_ascii_digit() || ":.,".contains(c);
    let (clock, rest) = text.split_at(text.find(|c| !is_clock(c)).unwrap_or(text.len()));
    let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, "0"));
    let mut parts = clock.split(':').map(small_number);
    let (mut hour, minute) = (parts.next()??, parts.next()??);
    let second = parts.next().unwrap_or(Some(0))?;
    if parts.next().is_some() || !is_digits(fraction) || fraction.len() > 9 {
        return None;
    }
    let nanosecond = fraction.parse::<u32>().ok()? * 10_u32.pow(9 - fraction.len() as u32);

    let mut rest = rest.trim_start();
    for (half, first_hour) in [("am", 0), ("pm", 12)] {
        if rest.get(..2).is_some_and(|r| r.eq_ignore_ascii_case(half)) {
            hour = (1..=12).contains(&hour).then_some(hour % 12 + first_hour)?;
            rest = rest[2..].trim_start();
        }
    }
    let zone = match rest {
        "" => None,
        "Z" | "z" | "UTC" | "GMT" => FixedOffset::east_opt(0),
        hours if hours.len() == 3 => Some(format!("{hours}:00").parse().ok()?),
        offset if offset.len() <= 6 => Some(offset.parse().ok()?),
        _ => return None,
    };
    let time = NaiveTime::from_hms_nano_opt(hour, minute, second, nanosecond)?;
    Some((time, zone))
}

fn small_number(text: &str) -> Option<u32> {
    (text.parse().ok()).filter(|_| text.len() <= 2 && is_digits(text))
}
