"""The billing of a gateway that sells model calls to teams.

A team's account has a monthly plan and any number of packs. Each member has a second
account, the daily cap. A call takes its tokens from both, or from neither.

Every account has a journal, so run `redis-quota sync` to store its entries in SQL.
"""

import secrets
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from datetime import date, datetime
from typing import Any
from urllib.parse import quote

from redis import Redis, RedisCluster

PLANS = frozendict(basic=5000, pro=20000)  # Tokens per month, lowest first.

WARNING_THRESHOLD = 1000  # The balances at which alerts.py acts.
TOP_UP_THRESHOLD = 200

DUPLICATE_SECONDS = 86400  # How long a served request is recognized as a duplicate.

DELETE_IF_EQUAL = (
    "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
)


class RejectedError(Exception):
    """An account is missing or has an insufficient balance."""


class DuplicateError(Exception):
    """The request is being served, or has been."""


class Team:
    """`zone` is a name such as Asia/Shanghai; the team's days and months follow it.

    `hold_seconds` must be longer than the longest pause in a stream. It is also how long the
    credit of a worker that has crashed stays held.
    """

    def __init__(
        self, client: Redis | RedisCluster, name: str, zone: str, hold_seconds: int = 60
    ) -> None:
        self.send: Callable[..., Any] = client.execute_command
        self.client = client
        self.zone = zone
        self.hold_seconds = hold_seconds
        # The braces put all the team's keys in one cluster slot, as a multi-key call needs.
        self.account = f"{{team:{quote(name)}}}"

    def pay_plan(self, plan: str, since: date, until: date) -> None:
        """Grants the plan's tokens each month from the billing day `since`, while it is paid.

        Call it for each payment, in any order and as often as it is delivered. Paying for
        a higher plan upgrades at once. Paying for a lower one lets the higher expire.
        """
        terms = ("FROM", self._format_midnight(since), "EVERY", 1, "MONTH")
        paid = ("UNTIL", self._format_midnight(until), "VERSION", until.toordinal())
        # Each tier is a grant of what it adds to the one below.
        tokens_below = 0
        for tier, tokens in PLANS.items():
            if tokens <= PLANS[plan]:
                self._upsert_grant(
                    self.account, tier, tokens - tokens_below, *terms, *paid
                )
            tokens_below = tokens

    def add_pack(self, payment: str, tokens: int, expires: datetime) -> None:
        """The pack is named after its payment, so a duplicate notification adds nothing."""
        until = int(expires.timestamp())
        self._upsert_grant(self.account, f"pack:{payment}", tokens, "UNTIL", until)

    def set_auto_top_up(self, is_enabled: bool) -> None:
        """The team is warned at a low balance either way."""
        thresholds = [WARNING_THRESHOLD, *([TOP_UP_THRESHOLD] if is_enabled else [])]
        alerts = ("ALERTS", len(thresholds), *thresholds)
        self.send("QUOTA.OPEN", self.account, "JOURNAL", *alerts)

    def set_daily_cap(self, user: str, tokens: int, version: int) -> None:
        """The cap is SOFT, so a call that overruns it takes nothing from the next day."""
        since = self._format_midnight(
            date(2020, 1, 1)
        )  # Any past day, but always the same.
        terms = ("FROM", since, "EVERY", 1, "DAY", "SOFT", "VERSION", version)
        self._upsert_grant(self._get_cap_key(user), "cap", tokens, *terms)

    def get_available(self, user: str) -> list[int | None]:
        """Returns what the team has available, and what the user has today."""
        return [
            self.send("QUOTA.REMAINGET", key) for key in self._get_account_keys(user)
        ]

    @contextmanager
    def call(self, user: str, request: str, estimate: int) -> Generator[Meter]:
        """Runs the body unless the request is a duplicate, and bills what it counted.

            with team.call("ada", request_id, estimate=500) as meter:
                for chunk in stream(prompt):
                    meter.add_tokens(chunk.tokens)

        If the body raises, the request may be retried.
        """
        # One run at a time owns the request. Its token distinguishes a retry of this SET,
        # which redis-py sends when a reply is lost, from another worker's SET.
        claim = f"{self.account}:request:{quote(user)}:{request}"
        run = secrets.token_hex(16)
        owner = self.client.set(claim, run, nx=True, get=True, ex=self.hold_seconds)
        if owner not in (None, run, run.encode()):
            raise DuplicateError(request)

        # Each run is billed under its own idempotency key. So if one stalls until its
        # claim has expired, and another claims the request, both are billed.
        meter = Meter(
            self, self._get_account_keys(user), f"{request}:{run}", claim, estimate
        )
        try:
            meter.reserve(estimate)
            try:
                yield meter
            finally:
                meter.settle()
        except BaseException:
            self.send("EVAL", DELETE_IF_EQUAL, 1, claim, run)
            raise
        self.client.set(claim, "served", ex=DUPLICATE_SECONDS)

    def _upsert_grant(
        self, account: str, name: str, total: int, *terms: str | int
    ) -> None:
        self.send("QUOTA.OPEN", account, "JOURNAL")
        self.send("QUOTA.GRANT", account, name, total, *terms)

    def _format_midnight(self, day: date) -> str:
        return f"{day:%Y-%m-%d}T00:00[{self.zone}]"

    def _get_cap_key(self, user: str) -> str:
        return f"{self.account}:cap:{user}"

    def _get_account_keys(self, user: str) -> list[str]:
        return [self.account, self._get_cap_key(user)]


class Meter:
    """Counts the tokens of one run, and keeps its hold ahead of them."""

    def __init__(
        self, team: Team, accounts: list[str], run: str, claim: str, step: int
    ) -> None:
        self._team, self._accounts = team, accounts
        self._run, self._claim, self._step = run, claim, step
        self._used = self._held = 0
        self._renew_at = 0.0

    def add_tokens(self, tokens: int) -> None:
        """Raises RejectedError when the stream must stop. These tokens are still billed."""
        self._used += tokens
        if self._used > self._held:
            try:
                self.reserve(self._used + self._step)
            except RejectedError:
                self.reserve(self._used)  # Less than a step is left.
        elif time.monotonic() > self._renew_at:
            self.reserve(self._held)

    def reserve(self, tokens: int) -> None:
        seconds = self._team.hold_seconds
        self._renew_at = time.monotonic() + seconds / 10
        self._send_command("QUOTA.RESERVE", tokens, seconds)
        self._team.client.expire(self._claim, seconds, gt=True)
        self._held = tokens

    def settle(self) -> None:
        self._send_command("QUOTA.SETTLE", self._used)

    def _send_command(self, command: str, tokens: int, *rest: int) -> None:
        legs = [*(account, tokens) for account in self._accounts]
        status, *values = self._team.send(command, *legs, self._run, *rest)
        if status < 0:
            leg, available = values
            reason = "is missing" if status == -1 else f"has only {available} available"
            raise RejectedError(f"{self._accounts[leg - 1]} {reason}")
