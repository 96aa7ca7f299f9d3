import os
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from itertools import permutations
from unittest.mock import patch
from zoneinfo import ZoneInfo

from redis import Redis, RedisCluster

from billing import DuplicateError, RejectedError, Team

# A zone where it is about noon, so that no day or month ends during a test.
ZONE = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"
SINCE = date(2024, 1, 31)
NEXT_YEAR = datetime.now(UTC) + timedelta(days=365)


def parse_map(reply):
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2]))


class BillingTest(unittest.TestCase):
    def setUp(self):
        first, *others = os.environ["REDIS_NODES"].split(",")
        self.client = (RedisCluster if others else Redis).from_url(f"redis://{first}")
        self.addCleanup(self.client.close)

    def create_team(self, suffix="", **options):
        team = Team(self.client, self.id() + suffix, ZONE, **options)
        team.pay_plan("basic", SINCE, NEXT_YEAR.date())
        team.set_daily_cap("ada", 1000, version=1)
        return team

    def show_account(self, team):
        return parse_map(team.send("QUOTA.SHOW", team.account))

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def serve_request(self, team, request, tokens, user="ada"):
        with team.call(user, request, estimate=tokens) as meter:
            meter.add_tokens(tokens)

    def test_call_is_billed_for_its_usage(self):
        for suffix in "abcdefghij":
            team = self.create_team(suffix)
            with team.call("ada", "1", estimate=800) as meter:
                self.assertEqual(team.get_available("ada"), [4200, 200])
                meter.add_tokens(350)
            self.assertEqual(team.get_available("ada"), [4650, 650])

    def test_call_is_journaled_on_both_accounts(self):
        team = self.create_team()
        self.serve_request(team, "1", 350)
        for account in (team.account, f"{team.account}:cap:ada"):
            _, kind, _, amount, *_ = team.send("QUOTA.ENTRIES", account, 9)[-1]
            self.assertEqual((kind, amount), (b"settle", 350))

    def test_plan_renews_on_billing_day(self):
        [plan] = map(parse_map, self.show_account(self.create_team())[b"grants"])
        renews = datetime.fromtimestamp(plan[b"renews"], ZoneInfo(ZONE))
        # It began on a 31st, so it renews as the last day of each month begins.
        self.assertEqual(((renews + timedelta(days=1)).day, renews.hour), (1, 0))
        self.assertTrue(0 < plan[b"renews"] - time.time() < 31 * 86400)

    def test_plan_is_consumed_before_pack_and_pack_expires(self):
        team = self.create_team()
        team.set_daily_cap("ada", 9000, version=2)
        for _ in range(2):
            team.add_pack("pay-1", 700, NEXT_YEAR)
        self.serve_request(team, "1", 5200)
        grants = map(parse_map, self.show_account(team)[b"grants"])
        used = {grant[b"name"]: grant[b"used"] for grant in grants}
        self.assertEqual(used, {b"basic": 5000, b"pack:pay-1": 200})

        team.add_pack("pay-2", 300, datetime.now(UTC) + timedelta(seconds=1))
        self.wait_until(lambda: team.get_available("ada") == [500, 3800])

    def test_unordered_payments_upgrade_immediately_and_downgrade_on_expiry(self):
        today = datetime.now(ZoneInfo(ZONE)).date()
        tomorrow = today + timedelta(days=1)
        payments = [("pro", today), ("pro", tomorrow), ("basic", date(2100, 1, 31))]
        for index, order in enumerate(permutations(payments)):
            team = self.create_team(str(index))
            self.serve_request(team, "1", 600)
            for plan, until in order:
                team.pay_plan(plan, SINCE, until)
            self.assertEqual(team.get_available("ada")[0], 19400)
            grants = map(parse_map, self.show_account(team)[b"grants"])
            ends = [datetime.fromtimestamp(g[b"until"], ZoneInfo(ZONE)) for g in grants]
            self.assertCountEqual(map(datetime.date, ends), [tomorrow, payments[2][1]])

    def test_expired_tier_leaves_lower_tier(self):
        team = self.create_team()
        team.pay_plan("pro", SINCE, date(2024, 2, 29))
        self.assertEqual(team.get_available("ada")[0], 5000)

    def test_rejected_call_does_not_run_and_can_be_retried(self):
        team = self.create_team()
        team.set_daily_cap("bob", 9000, version=1)
        for user, tokens, reason in [
            ("ada", 1001, "cap:ada has only 1000"),
            ("bob", 5001, "} has only 5000"),
            ("eve", 1, "cap:eve is missing"),
        ]:
            with (
                self.assertRaisesRegex(RejectedError, reason),
                team.call(user, "1", estimate=tokens),
            ):
                self.fail("the call ran")
        self.serve_request(team, "1", 1000)
        self.assertEqual(team.get_available("ada"), [4000, 0])

    def test_concurrent_duplicate_requests_run_once(self):
        team, start = self.create_team(), threading.Barrier(8)

        def try_serve(request):
            start.wait()
            try:
                self.serve_request(team, request, 10)
            except DuplicateError:
                return 0
            return 1

        with ThreadPoolExecutor(8) as pool:
            for request in map(str, range(20)):
                self.assertEqual(sum(pool.map(try_serve, [request] * 8)), 1)
        self.assertRaises(DuplicateError, self.serve_request, team, "0", 10)
        self.assertEqual(team.get_available("ada"), [4800, 800])

    def test_failed_call_is_billed_and_can_be_retried(self):
        team = self.create_team()
        with self.assertRaises(TimeoutError), team.call("ada", "1", 800) as meter:
            meter.add_tokens(12)
            raise TimeoutError
        self.serve_request(team, "1", 100)
        self.assertEqual(team.get_available("ada"), [4888, 888])

    def test_call_is_served_and_billed_once_if_every_command_is_retried(self):
        team, send = self.create_team(), self.client.execute_command

        def send_twice(*arguments, **options):
            send(*arguments, **options)
            return send(*arguments, **options)

        team.send = send_twice
        with patch.object(self.client, "execute_command", send_twice):
            self.serve_request(team, "1", 100)
        self.assertEqual(team.get_available("ada"), [4900, 900])

    def test_stream_increases_hold_until_rejected(self):
        team, available_amounts = self.create_team(), []
        with self.assertRaises(RejectedError), team.call("ada", "1", 300) as meter:
            while True:
                meter.add_tokens(200)
                available_amounts.append(team.get_available("ada")[1])
        self.assertEqual(available_amounts, [700, 300, 300, 200, 0])
        self.assertEqual(team.get_available("ada"), [3800, 0])

    def test_stream_extends_hold_and_claim(self):
        team = self.create_team()
        with team.call("ada", "1", estimate=300) as meter:
            team.hold_seconds = 600
            with patch("time.monotonic", return_value=time.monotonic() + 10):
                meter.add_tokens(1)
            [hold] = map(parse_map, self.show_account(team)[b"holds"])
            self.assertGreater(hold[b"ttl_ms"], 60_000)
            self.assertGreater(self.client.ttl(f"{team.account}:request:ada:1"), 60)

    def test_stalled_run_loses_claim_and_is_still_billed(self):
        team = self.create_team(hold_seconds=1)

        def try_serve():
            try:
                self.serve_request(team, "1", 100)
            except DuplicateError:
                return False
            return True

        with self.assertRaises(TimeoutError), team.call("ada", "1", 100) as stalled:
            stalled.add_tokens(100)
            self.wait_until(try_serve)
            raise TimeoutError
        self.assertEqual(team.get_available("ada"), [4800, 800])
        self.assertRaises(DuplicateError, self.serve_request, team, "1", 100)
