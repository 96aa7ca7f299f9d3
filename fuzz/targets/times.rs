//! Any text is rejected as a time, or starts a schedule with contiguous periods.

#![no_main]

use quota_core::schedule::{Interval, Schedule};
use quota_core::time::ZonedTime;

const UNITS: [&str; 7] = ["SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "YEAR"];
/// The last second of the year 9999.
const LAST: i64 = 253_402_300_799;

// The text is the input's prefix, so that dictionary tokens apply to it.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((text, &[unit, n, scale, a, b, c, d, e])) = input.split_last_chunk() else {
        return;
    };
    let Ok(from) = ZonedTime::parse(text) else {
        return;
    };
    let unit = UNITS[usize::from(unit) % UNITS.len()];
    let Ok(every) = Interval::new(i64::from(n) << (scale % 32), unit.as_bytes()) else {
        return;
    };
    let time = from.unix + i64::from_le_bytes([a, b, c, d, e, 0, 0, 0]);
    if time > LAST {
        return;
    }
    let (schedule, fresh) = (Schedule::new(every, &from), || Schedule::new(every, &from));
    let period = schedule.period(from.unix, time);
    assert!((period.start..period.end).contains(&time));
    assert_eq!(fresh().period(from.unix, period.start).end, period.end);
    if period.end <= LAST {
        let next = schedule.period(from.unix, period.end);
        assert_eq!(
            (next.start, next.end),
            (period.end, fresh().period(from.unix, period.end).end)
        );
    }
});
