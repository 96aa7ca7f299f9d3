//! Validates a statement from the config.
//!
//! The checks use tokens and not a syntax tree, because a parser would reject valid syntax that it
//! does not know. The database itself checks the grammar.

use anyhow::{Result, anyhow, bail, ensure};
use sqlparser::dialect::{MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, Tokenizer};

use super::connection::SqlConnection;
use super::dialect::Dialect;
use super::error::Error;
use super::param::Param;

const WRITE_KEYWORDS: [Keyword; 5] = [
    Keyword::UPDATE,
    Keyword::INSERT,
    Keyword::DELETE,
    Keyword::MERGE,
    Keyword::REPLACE,
];

/// A single write statement, whose row count shows whether it matched a row.
pub struct UserStatement {
    pub text: String,
    /// An `INSERT` can report several rows for one, as MySQL does for an upsert.
    pub is_insert: bool,
    /// Without whitespace and comments.
    tokens: Vec<Token>,
}

impl UserStatement {
    pub fn parse(text: String, dialect: Dialect) -> Result<Self> {
        let syntax: &dyn sqlparser::dialect::Dialect = match dialect {
            Dialect::Postgres => &PostgreSqlDialect {},
            Dialect::Mysql | Dialect::Mariadb => &MySqlDialect {},
            Dialect::Sqlite => &SQLiteDialect {},
        };
        let mut tokens = Tokenizer::new(syntax, &text).tokenize()?;
        tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
        let write = find_write_keyword(&tokens)?;
        Ok(Self {
            text,
            is_insert: matches!(write, Keyword::INSERT | Keyword::REPLACE),
            tokens,
        })
    }

    /// A statement that only plans this one, which needs its tables, table locks and privileges.
    pub fn build_explain(&self) -> String {
        format!("EXPLAIN {}", self.text)
    }

    /// Checks the syntax, the placeholders and the privileges, without executing the statement.
    pub fn validate(&self, sql: &mut SqlConnection, params: &[Param]) -> Result<()> {
        let is_postgres = sql.dialect == Dialect::Postgres;
        let add_hint = |error: Error| {
            let hint = match &*error.code {
                _ if is_postgres && self.text.contains('?') && !self.text.contains('$') => {
                    ". PostgreSQL writes its placeholders as $1, $2 and so on"
                }
                "42883" | "42804" => ". A param is text unless its name ends in :int",
                _ => "",
            };
            anyhow!("{error}{hint}")
        };

        // Behind a connection pooler, only a transaction stays on one session.
        sql.begin()?;
        let param_count = params.len();
        let placeholder_count = sql.count_placeholders(&self.text, params);
        let placeholder_count = placeholder_count.map_err(add_hint)?;
        ensure!(
            placeholder_count == param_count,
            "sql has {placeholder_count} placeholders and {param_count} params"
        );
        for number in (1..=param_count).filter(|_| is_postgres) {
            let placeholder = Token::Placeholder(format!("${number}"));
            ensure!(
                self.tokens.contains(&placeholder),
                "sql has {param_count} params, and no {placeholder}"
            );
        }
        sql.execute(&self.build_explain(), params)
            .map_err(add_hint)?;
        Ok(sql.rollback()?)
    }

    /// Whether the statement assigns to `column` of `table`. Both names may be quoted.
    pub fn assigns_column(&self, table: &str, column: &str) -> bool {
        let is_identifier = |token: &Token, name: &str| {
            let name = name.trim_matches(['"', '`']).to_uppercase();
            matches!(token, Token::Word(word) if word.value.to_uppercase() == name)
        };
        let mut target =
            (self.tokens.iter()).take_while(|token| get_keyword(token) != Keyword::SET);
        let mut pairs = self.tokens.windows(2);
        // PostgreSQL's operators can be any run of symbols, so `used=-$1` has the operator `=-`.
        let is_assignment = |token: &Token| token.to_string().starts_with('=');
        target.any(|token| is_identifier(token, table))
            && pairs.any(|pair| is_identifier(&pair[0], column) && is_assignment(&pair[1]))
    }
}

fn get_keyword(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

/// The row count is the only evidence of a missed row, so this rejects any statement whose count
/// does not describe exactly one write.
fn find_write_keyword(tokens: &[Token]) -> Result<Keyword> {
    let tokens = tokens.strip_suffix(&[Token::SemiColon]).unwrap_or(tokens);
    ensure!(
        !tokens.contains(&Token::SemiColon),
        "sql must be one statement, or a missed row would go undetected. Use one [[apply]] for each"
    );

    let mut depth = 0;
    for (index, token) in tokens.iter().enumerate() {
        let keyword = get_keyword(token);
        let is_function = tokens.get(index + 1) == Some(&Token::LParen);
        let is_write = WRITE_KEYWORDS.contains(&keyword) && !is_function;
        match token {
            _ if is_write && depth == 0 => return Ok(keyword),
            _ if is_write && tokens[index - 1] == Token::LParen => break,
            _ if keyword == Keyword::SELECT && depth == 0 => break,
            _ if get_keyword(&tokens[0]) != Keyword::WITH => break,
            Token::LParen => depth += 1,
            Token::RParen => depth -= 1,
            _ => {}
        }
    }
    bail!("sql must be one UPDATE, INSERT, DELETE or MERGE, or a missed row would go undetected")
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIALECTS: [Dialect; 3] = [Dialect::Postgres, Dialect::Mysql, Dialect::Sqlite];

    #[test]
    fn accepts_a_single_counted_write() {
        for text in [
            "update t SET a = ';' ; -- done; really",
            "/* SELECT; */ UPDATE t SET a = (SELECT 1)",
            "WITH x AS (SELECT replace(a, 'b', 'c') FROM u FOR UPDATE) UPDATE t SET a = 1",
            "UPDATE t SET a=-1",
        ] {
            for dialect in DIALECTS {
                let statement = UserStatement::parse(text.into(), dialect).unwrap();
                assert!(!statement.is_insert, "{text}");
                assert!(statement.assigns_column("T", "\"a\""), "{text}");
                assert!(!statement.assigns_column("t", "b"), "{text}");
            }
        }
    }

    #[test]
    fn rejects_statements_whose_row_count_hides_a_missed_row() {
        for text in [
            "",
            "SELECT f($1)",
            "CALL p(?)",
            "SELECT 1 FROM t FOR UPDATE",
            "UPDATE t SET a = 1; UPDATE u SET a = 1",
            "WITH x AS (UPDATE t SET a = 1 RETURNING a) SELECT 1",
            "WITH x AS (UPDATE t SET a = 1) INSERT INTO log VALUES (1)",
        ] {
            for dialect in DIALECTS {
                assert!(
                    UserStatement::parse(text.into(), dialect).is_err(),
                    "{text}"
                );
            }
        }
    }
}
