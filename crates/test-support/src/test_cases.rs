/// Defines the test `function::case` for each `case(arguments)`, which calls `function`.
///
/// The `test-case` crate would enable a feature of `syn`, so that a test build could not reuse any
/// dependency that has a derive macro.
#[macro_export]
macro_rules! test_cases {
    ($function:ident: $($case:ident($($argument:expr),* $(,)?)),+ $(,)?) => {
        mod $function {
            use super::*;

            $(#[test]
            fn $case() {
                $function($($argument),*);
            })+
        }
    };
}
