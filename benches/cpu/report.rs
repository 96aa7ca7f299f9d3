//! Collects results into Markdown tables, and prints each row as it is measured.

pub struct Table {
    pub title: &'static str,
    /// Explains the cells.
    pub description: &'static str,
}

pub struct Row {
    pub name: String,
    bound: Option<Bound>,
    /// One per server.
    pub cells: Vec<Cell>,
}

/// The target for a measurement.
#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Clone)]
pub struct Cell {
    pub value: f64,
    /// For a ratio, the value that built-in commands reach.
    pub limit: Option<f64>,
    text: String,
    detail: String,
}

pub struct Report {
    pub servers: Vec<String>,
    /// Lowercase filters. A row is selected if its name or its table's title contains one.
    only: Vec<String>,
    tables: Vec<(&'static Table, Vec<Row>)>,
}

impl Cell {
    pub fn new(value: f64, text: String) -> Self {
        Self {
            value,
            limit: None,
            text,
            detail: String::new(),
        }
    }

    pub fn with_limit(self, limit: Option<f64>) -> Self {
        Self { limit, ..self }
    }

    pub fn with_detail(self, detail: String) -> Self {
        Self { detail, ..self }
    }
}

impl Row {
    pub fn new(name: &str, bound: Option<Bound>) -> Self {
        Self {
            name: name.into(),
            bound,
            cells: Vec::new(),
        }
    }

    fn to_markdown(&self) -> String {
        let bound = match self.bound {
            Some(Bound::AtLeast(minimum)) => format!("≥{minimum}"),
            Some(Bound::AtMost(maximum)) => format!("≤{maximum}"),
            None => String::new(),
        };
        let mut line = format!("| {} | {bound} |", self.name);
        for cell in &self.cells {
            let marker = if self.is_missed_by(cell) { "†" } else { "" };
            line += &if cell.detail.is_empty() {
                format!(" {}{marker} |", cell.text)
            } else {
                format!(" **{}**{marker} {} |", cell.text, cell.detail)
            };
        }
        line + "\n"
    }

    fn is_missed_by(&self, cell: &Cell) -> bool {
        self.bound.is_some_and(|bound| match bound {
            Bound::AtLeast(minimum) => cell.value < minimum,
            Bound::AtMost(maximum) => cell.value > maximum,
        })
    }
}

impl Report {
    pub fn new(servers: Vec<String>, only: &str) -> Self {
        let only = only
            .split(',')
            .map(|text| text.trim().to_lowercase())
            .collect();
        Self {
            servers,
            only,
            tables: Vec::new(),
        }
    }

    /// Measures and prints `row`, if it matches a filter.
    pub fn add(
        &mut self,
        table: &'static Table,
        mut row: Row,
        measure: impl FnOnce() -> Vec<Cell>,
    ) {
        let text = format!("{}: {}", table.title, row.name).to_lowercase();
        if !self.only.iter().any(|part| text.contains(part)) {
            return;
        }
        if self.get_rows(table).is_empty() {
            print!("{}", self.format_heading(table));
            self.tables.push((table, Vec::new()));
        }
        row.cells = measure();
        print!("{}", row.to_markdown());
        self.tables.last_mut().unwrap().1.push(row);
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn get_rows(&self, table: &Table) -> &[Row] {
        let entry = self
            .tables
            .iter()
            .find(|(candidate, _)| candidate.title == table.title);
        entry.map_or(&[], |(_, rows)| rows)
    }

    fn format_header(&self) -> String {
        let servers = self.servers.join(" | ");
        let rules = "--:|".repeat(self.servers.len());
        format!("| Job | Target | {servers} |\n|---|---|{rules}\n")
    }

    pub fn to_markdown(&self) -> String {
        let mut text = String::new();
        for (table, rows) in &self.tables {
            text += &self.format_heading(table);
            text.extend(rows.iter().map(Row::to_markdown));
        }
        text
    }

    /// Lists the rows that miss their targets.
    pub fn summarize_targets(&self) -> String {
        let mut missed = String::new();
        for (table, rows) in &self.tables {
            for row in rows {
                if row.cells.iter().any(|cell| row.is_missed_by(cell)) {
                    missed += &format!("\n- {}: {}", table.title, row.name);
                }
            }
        }
        if missed.is_empty() {
            return "Every figure meets its target.".into();
        }
        format!("A dagger (†) marks each figure that misses its target:\n{missed}")
    }

    fn format_heading(&self, table: &Table) -> String {
        format!(
            "\n## {}\n\n{}\n\n{}",
            table.title,
            table.description,
            self.format_header()
        )
    }
}

/// Formats `value` as an integer with thousands separators.
pub fn format_thousands(value: f64) -> String {
    match value.round() as u64 {
        small @ ..1000 => small.to_string(),
        large => format!(
            "{},{:03}",
            format_thousands((large / 1000) as f64),
            large % 1000
        ),
    }
}
