//! A token stays in an account across releases. If the digest of its key changed, every account
//! would appear to be renamed.

use reconcile::{CommitId, FencingToken};

#[test]
fn token_encoding_is_pinned() {
    let token = FencingToken::new(
        CommitId { run: 1, commit: 2 },
        3,
        b"lasting",
        (115_454_099_958_218_381_i64 >> 32) as u32,
    );
    let fields = [1, 2, 3, 115_454_099_958_218_381_i64];
    let bytes = fields.map(i64::to_le_bytes).concat();
    assert_eq!(token.to_bytes(), bytes);
    assert_eq!(FencingToken::parse(&bytes), Some(token));
    assert_eq!(FencingToken::parse(&bytes[1..]), None);
}
