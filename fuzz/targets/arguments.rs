//! Argument parsing never panics, and the key positions form one range with a constant step.

#![no_main]

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let arguments: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
    let Some(keys) = redis_quota::parsed_keys(&arguments) else {
        return;
    };
    assert!(keys.first().is_none_or(|first| *first == 1));
    assert!(keys.last().is_none_or(|last| *last < arguments.len()));
    assert!(
        keys.windows(3)
            .all(|keys| keys[1] - keys[0] == keys[2] - keys[1])
    );
});
