//! An `[[apply]]`: a statement from the config that runs for each account, grant and period.

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;

use super::usage::UsageDelta;
use crate::sql::{Param, SqlConnection, UserStatement};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    accounts: String,
    sql: String,
    params: Vec<String>,
}

/// A section whose statement has not been checked against the database yet.
pub struct ApplyConfig {
    name: String,
    sql: String,
    accounts: Regex,
    params: Vec<ParamSource>,
}

pub struct Apply {
    /// Such as `[[apply]] 2`, for messages.
    pub name: String,
    pub statement: UserStatement,
    accounts: Regex,
    params: Vec<ParamSource>,
}

enum ParamSource {
    Amount,
    Period,
    Text(TextSource),
    Int(TextSource),
}

enum TextSource {
    Account,
    Grant,
    Capture(String),
}

impl ApplyConfig {
    pub fn new(section: Section, number: usize) -> Result<Self> {
        let name = format!("[[apply]] {number}");
        let accounts =
            Regex::new(&section.accounts).with_context(|| format!("{name}: accounts"))?;
        let source = |param: &String| {
            ParamSource::new(param, &accounts)
                .with_context(|| format!("{name}: the param {param:?}"))
        };
        let params = section.params.iter().map(source).collect::<Result<_>>()?;
        Ok(Self {
            name,
            sql: section.sql,
            accounts,
            params,
        })
    }
}

impl Apply {
    /// Validates the statement against the database, without executing it.
    pub fn new(config: ApplyConfig, sql: &mut SqlConnection) -> Result<Self> {
        let statement = UserStatement::parse(config.sql, sql.dialect);
        let apply = Self {
            statement: statement.context(config.name.clone())?,
            name: config.name,
            accounts: config.accounts,
            params: config.params,
        };
        if sql.is_read_only {
            return Ok(apply);
        }
        let (_, nulls) = apply.build_probe();
        apply
            .statement
            .validate(sql, &nulls)
            .context(apply.name.clone())?;
        Ok(apply)
    }

    /// The statement's `EXPLAIN`, with null parameters.
    pub fn build_probe(&self) -> (String, Vec<Param<'static>>) {
        let null = |source: &ParamSource| match source {
            ParamSource::Text(_) => Param::Text(None),
            _ => Param::Int(None),
        };
        let nulls = self.params.iter().map(null).collect();
        (self.statement.build_explain(), nulls)
    }

    pub fn matches(&self, escaped_key: &str) -> bool {
        self.accounts.is_match(escaped_key)
    }

    pub fn bind_params<'a>(
        &self,
        escaped_key: &'a str,
        delta: &UsageDelta<'a>,
    ) -> Result<Vec<Param<'a>>> {
        let captures = self.accounts.captures(escaped_key);
        let text = |name: &TextSource| match name {
            TextSource::Account => Ok(delta.account),
            TextSource::Grant => Ok(delta.grant),
            TextSource::Capture(group) => (captures.as_ref())
                .and_then(|captures| Some(captures.name(group)?.as_str()))
                .with_context(|| format!("the group {group:?} did not participate in the match")),
        };
        let bind = |source: &ParamSource| match source {
            ParamSource::Amount => Ok(Param::Int(Some(delta.amount))),
            ParamSource::Period => Ok(Param::Int(Some(delta.period))),
            ParamSource::Text(name) => Ok(Param::Text(Some(text(name)?))),
            ParamSource::Int(name) => {
                let text = text(name)?;
                let int = text.parse().ok();
                ensure!(int.is_some(), "'{text:.100}' is not a 64-bit integer");
                Ok(Param::Int(int))
            }
        };
        self.params.iter().map(bind).collect()
    }
}

impl ParamSource {
    fn new(param: &str, accounts: &Regex) -> Result<Self> {
        let (name, with_type): (_, fn(TextSource) -> Self) = match param.split_once(':') {
            None => (param, Self::Text),
            Some((name, "int")) => (name, Self::Int),
            Some(_) => bail!("only :int may follow a name"),
        };
        let is_group = accounts.capture_names().any(|group| group == Some(name));
        let built_in = match name {
            "amount" => Self::Amount,
            "period" => Self::Period,
            "account" => with_type(TextSource::Account),
            "grant" => with_type(TextSource::Grant),
            _ if is_group => return Ok(with_type(TextSource::Capture(name.into()))),
            _ => bail!("expected amount, account, grant, period or a named group of accounts"),
        };
        ensure!(
            !is_group,
            "that name is built in, so rename the group in accounts"
        );
        Ok(built_in)
    }
}
