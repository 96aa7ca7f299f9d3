//! The table `quota_runs`, in which each run of a sync numbers its commits.

use std::collections::BTreeSet;
use std::time::UNIX_EPOCH;

use reconcile::{CommitId, Run, RunTable};

use super::tables::{RUNS, keep_greater};
use crate::sql::Type::Int;
use crate::sql::{self, Param, SqlConnection};

/// Reads the rows of `run_ids`, and of every run that has lost a commit.
pub fn read_runs(sql: &mut SqlConnection, run_ids: &[i64]) -> sql::Result<Vec<Run>> {
    let query = format!(
        "SELECT t.run, t.commits, t.seen FROM {} {} quota_runs AS t ON t.run = v.run
         UNION SELECT run, commits, seen FROM quota_runs WHERE seen > commits",
        sql.dialect.row_set(&[("run", Int)]),
        sql.dialect.lookup_join()
    );
    // The row of run 0 stands for those that were deleted.
    let requested: BTreeSet<_> = run_ids.iter().chain(&[0]).map(|run| (run,)).collect();
    let rows = sql.query_batch(&query, requested)?.into_iter();
    let run = |(run, commits, lost_commit)| Run {
        run,
        commits,
        lost_commit,
    };
    Ok(rows.map(run).collect())
}

pub fn accept_losses(sql: &mut SqlConnection) -> sql::Result<()> {
    sql.execute_script("UPDATE quota_runs SET commits = seen WHERE seen > commits")
}

/// Deletes the rows of old runs. Every account must have been checked, with no loss found.
pub fn delete_old_runs(sql: &mut SqlConnection) -> sql::Result<()> {
    let cutoff = reconcile::compute_run_cutoff(sql.get_unix_seconds());
    let is_old = format!("run < 0 AND run >= {cutoff} AND seen <= commits");
    let oldest = sql.query_integer("SELECT max(run) FROM quota_runs WHERE run < 0")?;
    if (cutoff..0).contains(&oldest) {
        sql.execute_batch(
            &RUNS.build_upsert(sql.dialect, keep_greater),
            [(0, -cutoff, 0)],
        )?;
        sql.execute_script(&format!("DELETE FROM quota_runs WHERE {is_old}"))?;
    }
    Ok(())
}

impl RunTable for SqlConnection {
    type Error = sql::Error;

    fn get_unix_seconds(&self) -> i64 {
        UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs()
            .cast_signed()
    }

    fn start_run(&mut self, first: CommitId) -> sql::Result<()> {
        let row = (first.run, first.commit, 0);
        self.execute_batch(&RUNS.build_insert(self.dialect), [row])
            .map(drop)
    }

    fn extend_run(&mut self, last: CommitId, commit: i64) -> sql::Result<bool> {
        let [first, second, third] = [1, 2, 3].map(|n| self.dialect.placeholder(n));
        let update = format!(
            "UPDATE quota_runs SET commits = {first} WHERE run = {second} AND commits >= {third}"
        );
        let params = [commit, last.run, last.commit].map(|n| Param::Int(Some(n)));
        Ok(self.execute(&update, &params)? == 1)
    }

    fn record_loss(&mut self, lost: CommitId) -> sql::Result<()> {
        let row = (lost.run, 0, lost.commit);
        self.execute_batch(&RUNS.build_upsert(self.dialect, keep_greater), [row])
            .map(drop)
    }
}

/// Whether any sync has ever committed to this database.
pub fn has_commits(sql: &mut SqlConnection) -> sql::Result<bool> {
    Ok(sql.query_integer("SELECT 1 FROM quota_runs LIMIT 1")? == 1)
}
