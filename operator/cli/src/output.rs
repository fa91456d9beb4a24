//! Results go to standard output, and all else to standard error.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::Value;
use sublet_core::json::Json;

/// A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) -> Result<()> {
    offer(text).map(drop)
}

/// Prints, and says whether the reader is still there.
pub fn offer(text: &str) -> Result<bool> {
    if cfg!(test) {
        // The test harness captures only what the macros write.
        println!("{text}");
        return Ok(true);
    }
    let mut out = io::stdout().lock();
    match writeln!(out, "{}", text.trim_end_matches('\n')).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        result => Ok(result.is_ok()),
    }
}

pub fn note(text: &str) {
    if cfg!(test) {
        return eprintln!("{text}");
    }
    let _ = writeln!(io::stderr(), "{}", text.lines().map(plain).collect::<Vec<_>>().join("\n"));
}

/// Messages quote what tenants wrote, which must not reach a terminal as escape sequences.
pub fn plain(line: &str) -> String {
    line.replace(char::is_control, " ")
}

pub fn yaml(value: &Value) -> Result<String> {
    Ok(serde_saphyr::to_string_with_options(value, serde_saphyr::ser_options! { prefer_block_scalars: false })?)
}

/// Prints `value` for `-o json` and `-o yaml`, and otherwise these lines.
pub fn show(format: Option<&str>, value: &Value, lines: impl FnOnce() -> Vec<String>) -> Result<()> {
    match format {
        Some("json") => print(&format!("{value:#}")),
        Some("yaml") => print(&yaml(value)?),
        _ => lines().iter().try_for_each(|line| print(&plain(line))),
    }
}

/// An object as kubectl shows it.
pub fn tidy(mut object: Value) -> Value {
    object.unset("metadata.managedFields");
    object
}

pub fn row(cells: &[&str]) -> Vec<String> {
    cells.iter().map(|cell| (*cell).to_owned()).collect()
}

pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(widths.iter().copied()).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("   ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn age(since: Option<Timestamp>, now: Timestamp) -> String {
    match since.map(|since| (now.as_second() - since.as_second()).max(0)) {
        None => "<unknown>".into(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ 120..10_800) => format!("{}m", seconds / 60),
        Some(seconds @ 10_800..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}

pub fn exit_code(well: bool) -> ExitCode {
    if well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn columns_line_up_and_lines_end_without_spaces() {
        assert_eq!(table(&[row(&["NAME", "WHY"]), row(&["longer", ""])]), ["NAME     WHY", "longer"]);
    }

    #[test]
    fn a_tenants_text_cannot_steer_the_terminal() {
        assert_eq!(plain("a\u{1b}[2J\rb"), "a [2J b");
    }

    #[test]
    fn strings_that_look_like_other_types_stay_strings_in_yaml() {
        let value = json!({"a": ["no", "1.34", "", "!x", "null", "x".repeat(200), "two\nlines"], "b": {}});
        assert_eq!(serde_saphyr::from_str::<Value>(&yaml(&value).unwrap()).unwrap(), value);
    }
}
