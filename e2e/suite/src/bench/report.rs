//! The results in benchmarks.json, and the tables that are made from them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::figures::{self, Figure, Goal, Measurement, Sample, median};
use super::plot;

const MARKER: &str = "<!-- figures -->";
const PAGE: &str = "benchmarks.md";
const RESULTS: &str = "benchmarks.json";
const PLOT: &str = "benchmarks.svg";

/// By the figure's id.
pub type Rows = BTreeMap<String, Measurement>;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Results {
    sublet: Rows,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    peers: BTreeMap<String, Rows>,
}

pub struct Report {
    directory: PathBuf,
    results: Results,
}

impl Report {
    /// Fails now, not after minutes of measuring, if the files cannot take new figures.
    pub fn open(directory: &Path) -> Result<Self> {
        page_with(directory, "")?;
        let path = directory.join(RESULTS);
        let unreadable = || format!("cannot read {}", path.display());
        let results = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Results::default(),
            text => serde_json::from_str(&text.with_context(unreadable)?).with_context(unreadable)?,
        };
        Ok(Self { directory: directory.to_owned(), results })
    }

    /// Replaces the rows of these samples, in Sublet's table or a peer's, and returns those rows as a table.
    pub fn record(&mut self, peer: Option<&str>, samples: &[Sample]) -> Result<String> {
        let date = Timestamp::now().strftime("%F").to_string();
        let rows = gather(samples, &date, std::thread::available_parallelism()?.get());
        let recorded = table(&rows);
        match peer {
            Some(name) => self.results.peers.entry(name.to_owned()).or_default().extend(rows),
            None => self.results.sublet.extend(rows),
        }
        for (name, text) in [
            (RESULTS, serde_json::to_string_pretty(&self.results)? + "\n"),
            (PLOT, plot::svg(&self.results.sublet)),
            (PAGE, page_with(&self.directory, &section(&self.results))?),
        ] {
            let path = self.directory.join(name);
            std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(recorded)
    }
}

fn gather(samples: &[Sample], date: &str, cores: usize) -> Rows {
    let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
    let mut rows = Rows::new();
    for sample in samples {
        let empty = Measurement { date: date.to_owned(), cores, ..Measurement::default() };
        let row = rows.entry(sample.id.to_owned()).or_insert(empty);
        row.values.push(rounded(sample.value));
        row.baselines.extend(sample.baseline.map(rounded));
        row.floors.extend(sample.floor.map(rounded));
    }
    rows
}

fn page_with(directory: &Path, section: &str) -> Result<String> {
    let path = directory.join(PAGE);
    let page = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    between_markers(&page, section).with_context(|| format!("{} needs two lines with {MARKER}", path.display()))
}

fn between_markers(page: &str, section: &str) -> Option<String> {
    let (before, rest) = page.split_once(MARKER)?;
    let (_, after) = rest.split_once(MARKER)?;
    Some(format!("{before}{MARKER}\n{section}\n{MARKER}{after}"))
}

fn section(results: &Results) -> String {
    let mut blocks = Vec::new();
    if !results.sublet.is_empty() {
        blocks.extend([origin(&results.sublet), table(&results.sublet)]);
        blocks.push(format!("![Each figure as a share of what its goal allows]({PLOT})"));
    }
    for (name, rows) in &results.peers {
        blocks.extend([format!("### {name}"), origin(rows), table(rows)]);
    }
    format!("\n{}\n", blocks.join("\n\n"))
}

fn origin(rows: &Rows) -> String {
    let mut occasions: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (figure, row) in measured(rows) {
        occasions.entry((&row.date, row.cores)).or_default().insert(format!("`{}`", figure.part));
    }
    let sentences = occasions.into_iter().map(|((date, cores), parts)| {
        format!("Measured on {date} with {cores} cores: {}.", parts.into_iter().collect::<Vec<_>>().join(", "))
    });
    sentences.collect::<Vec<_>>().join("\n")
}

/// The figures that have a row, in the order of the table.
pub fn measured(rows: &Rows) -> impl Iterator<Item = (&'static Figure, &Measurement)> {
    figures::ALL.iter().filter_map(|figure| Some((figure, rows.get(figure.id)?)))
}

fn table(rows: &Rows) -> String {
    let mut lines = vec![
        "| Part | Figure | Result | Each run | Baseline | Floor | Goal | Verdict |".to_owned(),
        "|---|---|---|---|---|---|---|---|".to_owned(),
    ];
    for (figure, row) in measured(rows) {
        let Figure { part, title, unit, .. } = figure;
        let cell = |value: Option<f64>| value.map(|value| amount(value, unit)).unwrap_or_default();
        let (result, baseline) = (cell(figure.value(row)), cell(median(&row.baselines)));
        let runs = row.values.iter().map(|value| amount(*value, "")).collect::<Vec<_>>().join(", ");
        let (floor, goal, verdict) = (cell(median(&row.floors)), goal(figure), verdict(figure, row));
        lines.push(format!("| `{part}` | {title} | {result} | {runs} | {baseline} | {floor} | {goal} | {verdict} |"));
    }
    lines.join("\n")
}

fn verdict(figure: &Figure, row: &Measurement) -> &'static str {
    let is_met = |row: &Measurement| figure.verdict(row).map(|verdict| verdict.met);
    match (is_met(row), is_met(&Measurement { values: row.floors.clone(), ..row.clone() })) {
        (None, _) => "",
        (Some(true), _) => "met",
        (Some(false), Some(false)) => "**not met**, nor by the floor",
        (Some(false), _) => "**not met**",
    }
}

fn goal(figure: &Figure) -> String {
    match figure.goal {
        Goal::Unset => String::new(),
        Goal::Never => "none in any run".to_owned(),
        Goal::AtMost(limit) => format!("at most {}", amount(limit, figure.unit)),
        Goal::AddsAtMost(limit) => format!("at most baseline + {}", amount(limit, figure.unit)),
        Goal::TimesAtMost(factor) => format!("at most {factor} × baseline"),
        Goal::TimesAtLeast(factor) => format!("at least {factor} × baseline"),
    }
}

/// About three significant digits, and the unit.
pub fn amount(value: f64, unit: &str) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    let digits = format!("{value:.decimals$}");
    let digits = if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { digits.as_str() };
    format!("{digits} {unit}").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::figures::{DRAIN, START};

    #[test]
    fn amounts_lose_only_the_zeros_that_mean_nothing() {
        let amounts = [0.0, 1.204, 10.0, 26.26, 500.4].map(|value| amount(value, ""));
        assert_eq!(amounts, ["0", "1.2", "10", "26.3", "500"]);
    }

    #[test]
    fn a_row_has_the_median_its_baseline_and_the_verdict() {
        let samples = [DRAIN.beside(13.0, 10.0), DRAIN.beside(19.0, 11.0), DRAIN.beside(14.0, 9.0)];
        let rows = gather(&samples, "2030-01-02", 2);
        assert!(table(&rows).ends_with("| 14 s | 13, 19, 14 | 10 s |  | at most 1.2 × baseline | **not met** |"));
        for (floor, verdict) in [(11.0, "**not met**"), (13.0, "**not met**, nor by the floor")] {
            let row = table(&gather(&[DRAIN.beside(14.0, 10.0).above(floor)], "2030-01-02", 2));
            assert!(row.ends_with(&format!("| {floor} s | at most 1.2 × baseline | {verdict} |")), "{row}");
        }
        assert_eq!(origin(&rows), "Measured on 2030-01-02 with 2 cores: `drain`.");
    }

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let page = format!("a\n{MARKER}\nold\n{MARKER}\nb\n");
        assert_eq!(between_markers(&page, "new"), Some(page.replace("old", "new")));
        assert_eq!(between_markers(&format!("a\n{MARKER}\nb\n"), "new"), None);
    }

    #[test]
    fn a_later_run_replaces_its_own_rows_and_keeps_the_others() -> Result<()> {
        let directory = std::env::temp_dir().join(crate::unique("sublet-report"));
        std::fs::create_dir(&directory)?;
        std::fs::write(directory.join(PAGE), format!("{MARKER}\n{MARKER}\n"))?;
        Report::open(&directory)?.record(None, &[START.alone(9.5), DRAIN.beside(11.5, 10.0)])?;
        Report::open(&directory)?.record(None, &[START.alone(6.5)])?;
        Report::open(&directory)?.record(Some("Peer"), &[DRAIN.beside(35.5, 10.0)])?;
        let page = std::fs::read_to_string(directory.join(PAGE))?;
        std::fs::remove_dir_all(&directory)?;
        let (sublet, peer) = page.split_once("### Peer").context("the peer has no table")?;
        assert!(sublet.contains("| 6.5 s |") && sublet.contains("| 11.5 s |") && !sublet.contains("9.5"));
        assert!(peer.contains("| 35.5 s |"));
        Ok(())
    }
}
