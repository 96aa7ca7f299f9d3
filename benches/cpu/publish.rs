//! Writes the main figures into the manual, so that none is copied by hand.

use std::fs;
use std::path::Path;

use crate::report::{Cell, Report, Row};
use crate::{MAIN, chart, environment, memory};

pub fn write(docs: &Path, report: &Report) {
    let variants = report
        .get_rows(&MAIN)
        .chunk_by(|a, b| get_job_name(a) == get_job_name(b));
    let jobs: Vec<_> = variants.map(take_minimum).collect();
    let against_lua: Vec<_> = jobs
        .iter()
        .filter(|job| job.cells[0].limit.is_some())
        .collect();
    chart::draw(&docs.join("speed.svg"), &report.servers, &against_lua).unwrap();

    let rules = "--:|".repeat(report.servers.len());
    let mut table = format!("|Job|{}|\n|---|{rules}\n", report.servers.join("|"));
    table.extend(jobs.iter().map(format_row));
    let path = docs.join("performance.md");
    let page = fs::read_to_string(&path).unwrap();
    let page = replace_section(
        &page,
        "speed",
        &format!(
            "{table}\nThe machine had {}.",
            environment::describe_machine()
        ),
    );
    let page = replace_section(&page, "memory", &memory::summarize(report));
    fs::write(path, page).unwrap();
}

/// Returns the name of `row` without its variant suffix.
fn get_job_name(row: &Row) -> &str {
    row.name.rsplit_once(": ").unwrap().0
}

/// Returns a row with each server's minimum ratio over the `variants` of one job, and the limit in
/// that variant.
fn take_minimum(variants: &[Row]) -> Row {
    let mut row = Row::new(get_job_name(&variants[0]), None);
    for server in 0..variants[0].cells.len() {
        let cells = variants.iter().map(|variant| &variant.cells[server]);
        row.cells
            .extend(cells.min_by(|a, b| a.value.total_cmp(&b.value)).cloned());
    }
    row
}

fn format_row(job: &Row) -> String {
    let format_cell = |cell: &Cell| match cell.limit {
        Some(limit) => format!("**{:.1}**/{limit:.1}|", cell.value),
        None => format!("**{:.2}**|", cell.value),
    };
    let cells: String = job.cells.iter().map(format_cell).collect();
    format!("|{}|{cells}\n", job.name.replace('$', "\\$"))
}

/// Replaces the text between `<!--name-->` and `<!--/name-->`.
fn replace_section(page: &str, name: &str, text: &str) -> String {
    let open = format!("<!--{name}-->");
    let close = format!("<!--/{name}-->");
    let (before, rest) = page.split_once(&open).expect(&open);
    let (_, after) = rest.split_once(&close).expect(&close);
    format!("{before}{open}\n\n{text}\n\n{close}{after}")
}
