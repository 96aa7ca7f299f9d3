"""Warns a team whose credit is low, and tops it up from its card.

`redis-quota sync` puts each alert in the outbox `quota_alerts`. Every step here is idempotent,
and a row is deleted last. So a worker may crash at any point, and several may run at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any

from redis import Redis, RedisCluster

from billing import TOP_UP_THRESHOLD

TOP_UP_TOKENS = 2000  # How far above its threshold a top-up takes the balance.
CLAIM_PREFIX = "due:"

SELECT_ALERTS = """
    SELECT account, alert_id, threshold, balance, closed
    FROM quota_alerts JOIN quota_accounts USING (account) ORDER BY at, threshold DESC
"""
CLAIM_ALERT = "UPDATE quota_alerts SET alert_id = ? WHERE account = ? AND alert_id = ?"
FIND_ALERT = "SELECT 1 FROM quota_alerts WHERE account = ? AND alert_id = ?"
DELETE_ALERT = "DELETE FROM quota_alerts WHERE account = ? AND alert_id = ?"
# Another row for the threshold leads to a top-up of its own.
REQUEUE_ALERT = """
    UPDATE quota_alerts AS a SET alert_id = alert_id || '+', balance = ?
    WHERE account = ? AND alert_id = ? AND 1 = (
        SELECT count(*) FROM quota_alerts WHERE account = a.account AND threshold = a.threshold
    )
"""


@dataclass
class AlertWorker:
    """The last argument of each callback is an idempotency key, to pass to the provider.

    `send_warning` receives the account and its balance. `charge_card` receives the account and
    the tokens to pay for, and returns False if the card is declined.
    """

    client: Redis | RedisCluster
    database: Connection
    send_warning: Callable[[str, int, str], None]
    charge_card: Callable[[str, int, str], bool]

    def process_alerts(self) -> None:
        """Handles each row of the outbox once. Call it every few seconds."""
        rows = self.database.execute(SELECT_ALERTS).fetchall()
        for account, alert_id, threshold, balance, is_closed in rows:
            if is_closed:
                self._write_outbox(DELETE_ALERT, account, alert_id)
            # Otherwise Redis has lost the account, and the sync will recover it.
            elif self.client.exists(account):
                self._process_alert(account, alert_id, threshold, balance)

    def _process_alert(
        self, account: str, alert_id: str, threshold: int, balance: int
    ) -> None:
        # A claimed row may have been paid for, so it is completed whatever the balance is.
        if not alert_id.startswith(CLAIM_PREFIX):
            if self._get_balance(account) > threshold:
                self._write_outbox(DELETE_ALERT, account, alert_id)
                return
            self._write_outbox(CLAIM_ALERT, CLAIM_PREFIX + alert_id, account, alert_id)
            alert_id = CLAIM_PREFIX + alert_id
            if not self.database.execute(FIND_ALERT, (account, alert_id)).fetchall():
                return  # Another worker has completed or deleted it.
        if threshold == TOP_UP_THRESHOLD:
            self._top_up_account(account, alert_id, balance)
        else:
            self.send_warning(account, balance, f"{account}:{alert_id}")
        self._write_outbox(DELETE_ALERT, account, alert_id)

    def _top_up_account(self, account: str, alert_id: str, balance: int) -> None:
        # The amount depends only on the row, so that a repeated payment and grant are identical.
        tokens = TOP_UP_THRESHOLD - balance + TOP_UP_TOKENS
        if not self.charge_card(account, tokens, f"{account}:{alert_id}"):
            return
        send: Callable[..., Any] = self.client.execute_command
        send("QUOTA.GRANT", account, f"top-up:{alert_id}", tokens)

        # If settlements have kept the balance from rising above the threshold, no alert follows.
        balance = self._get_balance(account)
        if balance <= TOP_UP_THRESHOLD:
            self._write_outbox(REQUEUE_ALERT, balance, account, alert_id)

    def _get_balance(self, account: str) -> int:
        send: Callable[..., Any] = self.client.execute_command
        reply = send("QUOTA.SHOW", account, "LIMIT", 1)
        fields = (
            reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2]))
        )
        return int(fields[b"balance" if b"balance" in fields else "balance"])

    def _write_outbox(self, statement: str, *parameters: str | int) -> None:
        with self.database:
            self.database.execute(statement, parameters)
