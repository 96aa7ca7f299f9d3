//! The worked examples of `docs/accounts.md`, which need a renewal. They are read from that page.

use super::run_timeline;

const PAGE: &str = include_str!("../../../docs/accounts.md");

#[test]
fn worked_examples_have_the_documented_results() {
    let setup = PAGE.lines().filter(|line| line.starts_with("    QUOTA."));
    let setup: Vec<_> = setup.filter(|line| line.contains(" ada")).collect();
    let tables: Vec<_> = PAGE.split("| Time | Call | Available |").skip(1).collect();
    assert_eq!((setup.len(), tables.len()), (3, 4));

    // Monday's calls run at T, its late event is dated T+1, and Tuesday starts at T+2.
    let (mut monday, mut tuesday) = (String::new(), String::new());
    for (index, table) in tables.iter().enumerate() {
        let render_call = |call: &str| {
            call.replace(" ada", &format!(" ada{index}"))
                .replace("2027-03-01T00:00Z", "T-86398")
                .replace(r#""2027-03-01T23:55Z""#, "T+1")
        };
        for call in &setup {
            monday += &format!("{} -> 0 ...\n", render_call(call));
        }
        for row in table.lines().skip(2).take_while(|row| !row.is_empty()) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            let call = render_call(&cells[2].replace(['`', '\''], ""));
            let script = match &cells[1][..3] {
                "Mon" => &mut monday,
                _ => &mut tuesday,
            };
            *script += &format!("QUOTA.{call} -> ... {}\n", cells[3]);
        }
    }
    run_timeline(&[(0, &monday), (2, &tuesday)]);
}
