//! Draws each job's CPU time ratio of Lua to the module, with one bar per server, and a mark
//! for the ratio of Lua to built-in commands.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::Row;

const COLORS: [RGBColor; 3] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
];

pub fn draw(path: &Path, servers: &[String], jobs: &[&Row]) -> Result<(), Box<dyn Error>> {
    let bars = jobs.iter().flat_map(|job| &job.cells);
    let max_ratio = bars.fold(5.0, |max_ratio, bar| {
        bar.value.max(bar.limit.unwrap_or(0.0)).max(max_ratio)
    });
    let font = ("sans-serif", 15).into_font();
    let rows = jobs.len() as f64;

    let area = SVGBackend::new(path, (860, 110 + 40 * jobs.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("Server CPU time: Lua / module", ("sans-serif", 22))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(280)
        .build_cartesian_2d(0.0..max_ratio * 1.05, -rows..0.0)?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .disable_y_axis()
        .max_light_lines(0)
        .x_labels(8)
        .x_label_formatter(&|ratio| format!("{ratio:.0}x"))
        .label_style(font.clone())
        .draw()?;

    let style = |side| TextStyle::from(font.clone()).pos(Pos::new(side, VPos::Center));
    for (row, job) in jobs.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(0.0, -(row as f64) - 0.5));
        area.draw_text(&job.name, &style(HPos::Right), (x - 8, y))?;
    }
    let height = 0.8 / servers.len() as f64;
    for (index, (server, color)) in servers.iter().zip(COLORS.into_iter().cycle()).enumerate() {
        let bars = jobs.iter().enumerate().map(|(row, job)| {
            let top = -(row as f64) - 0.1 - index as f64 * height;
            let corners = [(0.0, top), (job.cells[index].value, top - height)];
            Rectangle::new(corners, color.filled())
        });
        let key = move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], color.filled());
        chart.draw_series(bars)?.label(server).legend(key);
    }
    let limits = jobs.iter().enumerate().flat_map(|(row, job)| {
        job.cells
            .iter()
            .enumerate()
            .filter_map(move |(index, cell)| {
                let top = -(row as f64) - 0.1 - index as f64 * height;
                let ends = [(cell.limit?, top), (cell.limit?, top - height)];
                Some(PathElement::new(ends, BLACK.stroke_width(2)))
            })
    });
    let key = |(x, y)| PathElement::new([(x + 7, y - 7), (x + 7, y + 7)], BLACK.stroke_width(2));
    chart
        .draw_series(limits)?
        .label("Lua / built-in")
        .legend(key);
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE)
        .label_font(font)
        .draw()?;
    Ok(area.present()?)
}
