import os
import sqlite3
import subprocess
import tempfile
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from redis import Redis, RedisCluster

from alerts import AlertWorker
from billing import Team

FIRST_NODE, *OTHER_NODES = os.environ["REDIS_NODES"].split(",")


class CrashError(Exception):
    pass


class AlertsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        directory = cls.enterClassContext(tempfile.TemporaryDirectory())
        cls.database_path = f"{directory}/quota.db"
        open(cls.database_path, "x").close()

    def setUp(self):
        self.client = self.enterContext(self.connect_to_redis())
        # The sync's probes cause MOVED errors, which must not count against the client.
        for address in [FIRST_NODE, *OTHER_NODES]:
            node = self.enterContext(Redis.from_url(f"redis://{address}"))
            self.addCleanup(node.config_resetstat)
        self.team = Team(self.client, self.id(), "UTC")
        self.team.set_auto_top_up(True)
        self.team.add_pack("first", 5000, datetime.now(UTC) + timedelta(days=1))
        # The providers' records, by idempotency key.
        self.warnings, self.payments = {}, {}

    def connect_to_redis(self):
        return (RedisCluster if OTHER_NODES else Redis).from_url(
            f"redis://{FIRST_NODE}"
        )

    def settle_and_sync(self, tokens, request):
        self.team.send("QUOTA.SETTLE", self.team.account, tokens, request)
        self.run_sync()

    def run_sync(self):
        urls = [f"--redis=redis://{FIRST_NODE}", f"--sql=sqlite://{self.database_path}"]
        program = os.environ["QUOTA_PROGRAM"]
        subprocess.run([program, "sync", "--drain", *urls], check=True)

    def send_warning(self, account, balance, key):
        self.warnings.setdefault(key, balance)

    def charge_card(self, account, tokens, key):
        self.assertEqual(self.payments.setdefault(key, tokens), tokens)
        return True

    def run_worker(self, charge_card=None):
        with closing(sqlite3.connect(self.database_path, timeout=60)) as database:
            charge_card = charge_card or self.charge_card
            worker = AlertWorker(self.client, database, self.send_warning, charge_card)
            worker.process_alerts()

    def assert_outcome(self, warnings, payments, available):
        self.assertEqual(list(self.warnings.values()), warnings)
        self.assertEqual(list(self.payments.values()), payments)
        self.assertEqual(self.team.get_available("ada")[0], available)
        with closing(sqlite3.connect(self.database_path)) as database:
            self.assertEqual(
                database.execute("SELECT * FROM quota_alerts").fetchall(), []
            )

    def test_each_crossing_warns_or_tops_up(self):
        for request, tokens in enumerate([4000, 1, 849, 2000]):
            self.settle_and_sync(tokens, request)
            self.run_worker()
        self.assert_outcome([1000, 200], [2050, 2000], 2200)

    def test_crashes_after_payment_and_after_grant_top_up_once(self):
        self.settle_and_sync(4900, "1")
        send = self.client.execute_command

        def crash_after_payment(*arguments):
            self.charge_card(*arguments)
            raise CrashError

        def crash_after_grant(command, *arguments, **options):
            reply = send(command, *arguments, **options)
            if command == "QUOTA.GRANT":
                raise CrashError
            return reply

        self.assertRaises(CrashError, self.run_worker, crash_after_payment)
        with patch.object(self.client, "execute_command", crash_after_grant):
            self.assertRaises(CrashError, self.run_worker)
        self.run_worker()
        self.assert_outcome([100], [2100], 2200)

    def test_two_workers_top_up_once(self):
        self.settle_and_sync(4900, "1")
        barrier = threading.Barrier(2, timeout=60)

        def charge_concurrently(*arguments):
            barrier.wait()
            return self.charge_card(*arguments)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self.run_worker, [charge_concurrently] * 2))
        self.assert_outcome([100], [2100], 2200)

    def test_top_up_is_repeated_if_balance_stays_below_threshold(self):
        self.settle_and_sync(4900, "1")
        self.settle_and_sync(3000, "2")
        for _ in range(3):
            self.run_worker()
        self.assert_outcome([100], [2100, 3000], 2200)

    def test_second_crossing_after_a_refund_tops_up_once(self):
        self.settle_and_sync(4900, "1")
        self.team.send("QUOTA.REFUND", self.team.account, 4900, "1")
        self.settle_and_sync(4900, "2")
        self.run_worker()
        self.assert_outcome([100], [2100], 2200)

    def test_alert_from_before_a_merge_is_ignored(self):
        self.run_sync()
        self.client.delete(self.team.account)
        self.team.set_auto_top_up(True)
        self.team.add_pack("second", 300, datetime.now(UTC) + timedelta(days=1))
        self.settle_and_sync(200, "1")
        self.run_worker()
        self.assert_outcome([], [], 5100)

    def test_declined_card_adds_no_credit(self):
        self.settle_and_sync(4900, "1")
        self.run_worker(lambda *_: False)
        self.assert_outcome([100], [], 100)

    def test_closed_account_is_not_charged(self):
        self.settle_and_sync(4900, "1")
        self.team.send("QUOTA.CLOSE", self.team.account)
        self.run_sync()
        self.run_worker()
        self.assert_outcome([], [], None)
