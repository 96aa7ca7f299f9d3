use super::*;
use crate::Error;

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Nil,
    Integer(i64),
    Bytes(Vec<u8>),
    Array(Vec<Value>),
}

impl<'a> Source<'a> for &'a Value {
    fn is_nil(self) -> bool {
        *self == Value::Nil
    }

    fn to_integer(self) -> Option<i64> {
        match self {
            Value::Integer(value) => Some(*value),
            _ => None,
        }
    }

    fn to_bytes(self) -> Option<&'a [u8]> {
        match self {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    fn to_elements(self) -> Option<impl Iterator<Item = Self>> {
        match self {
            Value::Array(elements) => Some(elements.iter()),
            _ => None,
        }
    }
}

/// A stack of open arrays, each with its declared length. The first is the root.
struct ValueBuilder(Vec<(usize, Vec<Value>)>);

impl ValueBuilder {
    fn push(&mut self, value: Value) {
        self.0.last_mut().unwrap().1.push(value);
        self.close_if_full();
    }

    fn close_if_full(&mut self) {
        if let Some((_, elements)) = self.0.pop_if(|(len, elements)| *len == elements.len()) {
            self.push(Value::Array(elements));
        }
    }
}

impl Encoder for ValueBuilder {
    fn write_nil(&mut self) {
        self.push(Value::Nil);
    }

    fn write_integer(&mut self, value: i64) {
        self.push(Value::Integer(value));
    }

    fn write_bytes(&mut self, value: &[u8]) {
        self.push(Value::Bytes(value.into()));
    }

    fn begin_array(&mut self, len: usize) {
        self.0.push((len, Vec::new()));
        self.close_if_full();
    }
}

const GRANT: GrantRow = GrantRow {
    name: b"plan",
    version: 2,
    total: 100,
    priority: 3,
    from: Some("2027-01-01T00:00Z"),
    until: None,
    every: Some("1 MONTH"),
    soft: true,
    rollover: Some(50),
    carried: 4,
    period: 1_798_761_600,
    used: -5,
    scope: Some(b"small"),
};

#[test]
fn grant_arguments_have_a_stable_order() {
    assert_eq!(
        GRANT.to_arguments().join(&b','),
        b"plan,2,100,3,2027-01-01T00:00Z,,1 MONTH,1,50,4,1798761600,-5,small"
    );
}

#[test]
fn decode_errors_name_the_field() {
    let decode =
        |text: &'static str| GrantRow::decode_fields(&mut text.split(',').map(str::as_bytes));
    assert_eq!(decode("plan,2"), Err(Error::Missing("total")));
    assert_eq!(decode("plan,x"), Err(Error::NotInteger("version")));
    assert_eq!(
        decode("plan,2,100,3,,,,2"),
        Err(Error::OutOfRange("soft", 0, 1))
    );
}

#[test]
fn account_reply_round_trips() {
    let correction = CorrectionRow {
        grant: b"plan",
        total_before: Some(1),
        used_after: 7,
        ..CorrectionRow::default()
    };
    let alert = AlertRow {
        threshold: 5,
        balance: -1,
    };
    let entries = [
        ("alert", Some(DetailRow::Alert(alert))),
        ("charge", None),
        ("grant", Some(DetailRow::Grant(GRANT))),
        ("correction", Some(DetailRow::Correction(correction))),
        ("from-a-newer-module", None),
    ];
    let entries = entries.map(|(kind, detail)| {
        let parts = [PartRow {
            grant: b"plan",
            period: 0,
            amount: 9,
        }]
        .into_iter()
        .collect();
        EntryReply {
            row: EntryRow {
                kind,
                parts,
                ..EntryRow::default()
            },
            detail,
        }
    });
    let expected = AccountReply {
        header: AccountHeader {
            fencing_token: b"\xff",
            grant_count: 1,
            alerts: Thresholds::new(vec![0, 5]).unwrap(),
            ..AccountHeader::default()
        },
        grants: vec![GRANT],
        entries: entries.to_vec(),
    };

    let mut builder = ValueBuilder(vec![(usize::MAX, Vec::new())]);
    let entries: smallvec::SmallVec<_, 4> = entries.into_iter().collect();
    encode_account(&mut builder, &expected.header, &expected.grants, &entries);
    assert_eq!(
        AccountReply::decode(&builder.0[0].1[0], "reply"),
        Ok(expected)
    );
}
