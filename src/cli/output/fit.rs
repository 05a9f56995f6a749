//! Fits a table to the width of a terminal: wide columns are cut, and then the last ones left out.

use std::borrow::Cow;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// No column is cut to less than this. A timestamp to the second fits.
const MIN_WIDTH: usize = 20;
/// `| ` before a cell and a space after it.
const BORDER: usize = 3;

fn line_width(widths: impl Iterator<Item = usize>) -> usize {
    widths.map(|width| width + BORDER).sum::<usize>() + 1
}

/// How many of the first columns fit in `limit`. It is at least one.
pub(super) fn columns_that_fit(widths: &[usize], limit: usize) -> usize {
    let fits = |count: &usize| {
        let narrowest = widths
            .iter()
            .take(*count)
            .map(|width| MIN_WIDTH.min(*width));
        // A column of `…` stands for those that are left out.
        line_width(narrowest.chain((*count < widths.len()).then_some(1))) <= limit
    };
    let most = widths.len().min(limit / BORDER);
    (1..=most).rev().find(fits).unwrap_or(1)
}

/// Narrows the widest of `widths` until a line fits in `limit`.
pub(super) fn narrow(widths: &mut [usize], limit: usize) {
    for _ in limit..line_width(widths.iter().copied()) {
        match widths.iter_mut().max() {
            Some(widest) if *widest > 1 => *widest -= 1,
            _ => return,
        }
    }
}

/// `text`, or its start and `…` if it is wider than `width`.
pub(super) fn cut(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 1;
    let start = text.chars().take_while(|character| {
        used += character.width().unwrap_or(0);
        used <= width
    });
    start.chain(['…']).collect::<String>().into()
}
