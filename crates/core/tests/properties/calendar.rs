//! Calendar periods of renewing grants.

use jiff::ZonedDateTime;

use crate::keyspace::{Keyspace, show};
use reference_model::Unit::{Day, Hour, Month, Week, Year};
use reference_model::{Command, Every, GrantArguments, Settings, Terms, Time};

/// Iterates over a grant's periods, checking each in its first and last millisecond.
fn periods(from: Time, every: Every) -> impl Iterator<Item = (i64, i64)> {
    let mut keyspace = Keyspace::default();
    let mut now = from.unix * 1000;
    let terms = Terms {
        total: 5,
        from: Some(from),
        every: Some(every),
        ..Terms::default()
    };
    let plan = GrantArguments {
        name: "plan".into(),
        terms,
        ..GrantArguments::default()
    };
    keyspace.execute(&Command::Open("a", Settings::default()), now);
    keyspace.execute(&Command::Grant("a", plan), now);
    std::iter::repeat_with(move || {
        let at = |keyspace: &Keyspace, now| {
            let grant = show(&keyspace.accounts["a"], now).grants.remove(0);
            (grant.period, grant.renews.unwrap(), grant.used)
        };
        let (start, end, used) = at(&keyspace, now);
        assert_eq!((start * 1000, used), (now, 0));
        keyspace.execute(&Command::Debit("a", 5), now);
        now = end * 1000;
        assert_eq!(at(&keyspace, now - 1), (start, end, 5));
        (start, end)
    })
}

fn time(civil: &str, zone: &'static str) -> Time {
    let zoned: ZonedDateTime = format!("{civil}[{zone}]").parse().unwrap();
    Time {
        unix: zoned.timestamp().as_second(),
        zone,
    }
}

/// Asserts that the first periods start at the space-separated local times `starts`.
#[track_caller]
fn assert_period_starts(zone: &'static str, every: Every, starts: &str) {
    let starts: Vec<_> = starts.split(' ').map(|civil| time(civil, zone)).collect();
    let actual = periods(starts[0], every)
        .take(starts.len())
        .map(|period| period.0);
    assert_eq!(
        Vec::from_iter(actual),
        Vec::from_iter(starts.iter().map(|start| start.unix))
    );
}

#[test]
fn month_end_is_clamped_and_restored() {
    assert_period_starts(
        "Asia/Shanghai",
        Every(1, Month),
        "2027-01-31T00:00 2027-02-28T00:00 2027-03-31T00:00 2027-04-30T00:00",
    );
}

#[test]
fn month_end_is_clamped_to_a_leap_day() {
    assert_period_starts(
        "Etc/UTC",
        Every(1, Month),
        "2028-01-30T12:00 2028-02-29T12:00 2028-03-30T12:00",
    );
}

#[test]
fn leap_day_recurs_only_in_leap_years() {
    assert_period_starts(
        "Etc/UTC",
        Every(2, Year),
        "2096-02-29T00:00 2098-02-28T00:00 2100-02-28T00:00 2102-02-28T00:00 2104-02-29T00:00",
    );
}

#[test]
fn start_in_a_dst_gap_moves_forward() {
    assert_period_starts(
        "America/New_York",
        Every(1, Day),
        "2027-03-13T02:30 2027-03-14T03:30 2027-03-15T02:30",
    );
}

#[test]
fn start_in_a_dst_fold_uses_the_first_offset() {
    assert_period_starts(
        "America/New_York",
        Every(1, Day),
        "2027-11-06T01:30 2027-11-07T01:30-04:00 2027-11-08T01:30",
    );
}

#[test]
fn first_period_may_use_the_second_offset_of_a_fold() {
    assert_period_starts(
        "America/New_York",
        Every(1, Week),
        "2027-11-07T01:30-05:00 2027-11-14T01:30",
    );
}

#[test]
fn hourly_interval_ignores_dst() {
    assert_period_starts(
        "America/New_York",
        Every(24, Hour),
        "2027-03-13T12:00 2027-03-14T13:00",
    );
}

#[test]
fn skipped_day_has_no_period() {
    assert_period_starts(
        "Pacific/Apia",
        Every(1, Day),
        "2011-12-29T09:00 2011-12-31T09:00 2012-01-01T09:00",
    );
}

#[test]
fn periods_match_the_model_over_years() {
    let zones = [
        "Europe/London",
        "America/Santiago",
        "Australia/Lord_Howe",
        "Pacific/Apia",
    ];
    let starts = [
        "2008-02-29T00:00",
        "2010-10-31T01:30",
        "2011-01-30T02:15",
        "2011-03-31T23:59:59",
    ];
    for (zone, start) in zones
        .into_iter()
        .flat_map(|zone| starts.map(|start| (zone, start)))
    {
        let from = time(start, zone);
        for (every, count) in [
            (Every(1, Day), 500),
            (Every(2, Week), 100),
            (Every(1, Month), 120),
            (Every(1, Year), 100),
        ] {
            for period in periods(from, every).take(count) {
                assert_eq!(
                    period,
                    every.get_period_bounds(from, period.0),
                    "{every:?} from {start} in {zone}"
                );
            }
        }
    }
}
