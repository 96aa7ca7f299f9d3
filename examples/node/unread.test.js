import assert from "node:assert/strict";
import { test } from "node:test";
import { Cluster, Redis } from "ioredis";
import { applyEvent, getTotal, listBadges, markAllRead } from "./unread.js";

const nodes = process.env.REDIS_NODES.split(",");

function connect(t, overrides = {}) {
	const options = { stringNumbers: true, ...overrides };
	const redis =
		nodes.length > 1
			? new Cluster(nodes, { redisOptions: options })
			: new Redis(nodes[0], options);
	t.after(() => redis.disconnect());
	return redis;
}

const range = (length) => Array.from({ length }, (_, i) => i + 1);

const createEvent = (kind, user, conversation, seq) => ({
	kind,
	user,
	conversation,
	seq: String(seq),
});

/** Returns each event 1 to 3 times, in an order that depends on `seed`. */
function duplicateAndShuffle(events, seed) {
	const random = () => {
		seed = (seed * 48271) % 2147483647;
		return seed;
	};
	return events
		.flatMap((event) => range(1 + (random() % 3)).map(() => [random(), event]))
		.sort(([a], [b]) => a - b)
		.map(([, event]) => event);
}

test("any order and repetition of events produces the same badges", async (t) => {
	const redis = connect(t);
	for (const user of range(20)) {
		const events = [
			...["a", "b", "é"].flatMap((name) =>
				range(9).map((seq) => createEvent("posted", user, name, seq)),
			),
			...[2, 4].map((seq) => createEvent("read", user, "a", seq)),
			createEvent("read", user, "b", 9),
			createEvent("removed", user, "é", 3),
		];
		for (const event of duplicateAndShuffle(events, user)) {
			await applyEvent(redis, event);
		}
		assert.deepEqual(await listBadges(redis, user), [
			["a", 5, "9"],
			["é", 8, "9"],
		]);
		assert.equal(await getTotal(redis, user), 13);
	}
});

test("mark-all-read in two tabs leaves only concurrent posts unread", async (t) => {
	const [consumer, ...tabs] = range(3).map(() => connect(t));
	const [user, names] = [100, ["a", "b", "c"]];
	const marked = { a: 0, b: 0, c: 0 };
	const post = async (seq) => {
		const events = names.map((name) => createEvent("posted", user, name, seq));
		await Promise.all(
			duplicateAndShuffle(events, seq).map((event) =>
				applyEvent(consumer, event),
			),
		);
	};
	const clear = async (tab, concurrentSeq) => {
		const shown = await listBadges(tab, user);
		await post(concurrentSeq);
		await markAllRead(tab, user, shown);
		for (const [name, , latest] of shown) {
			marked[name] = Math.max(marked[name], latest);
		}
	};
	for (let seq = 3; seq <= 300; seq += 3) {
		await Promise.all([
			post(seq - 2),
			clear(tabs[0], seq - 1),
			clear(tabs[1], seq),
		]);
		const unread = names.reduce((sum, name) => sum + seq - marked[name], 0);
		assert.equal(await getTotal(consumer, user), unread);
	}
	assert.ok(marked.a >= 297);
});

test("mark-all-read splits conversations into batches", async (t) => {
	const [redis, user] = [connect(t), 101];
	const events = range(2500).map((i) =>
		createEvent("posted", user, `c${i}`, 7),
	);
	await Promise.all(events.map((event) => applyEvent(redis, event)));
	assert.equal(await getTotal(redis, user), 2500);
	await markAllRead(redis, user, await listBadges(redis, user));
	assert.equal(await getTotal(redis, user), 0);
});

test("concurrent calls share one write for each server", async (t) => {
	const redis = connect(t);
	const postToAll = (seq) =>
		Promise.all(
			range(100).map((i) =>
				applyEvent(redis, createEvent("posted", 1000 + i, "a", seq)),
			),
		);
	// The first calls open the connections.
	await postToAll(1);
	await new Promise(setImmediate);
	const spies = (redis.nodes?.("master") ?? [redis]).map(({ stream }) => [
		t.mock.method(stream, "_write"),
		t.mock.method(stream, "_writev"),
	]);
	assert.deepEqual(await postToAll(2), Array(100).fill(2));
	assert.deepEqual(
		spies.map((pair) => pair.map((spy) => spy.mock.callCount())),
		nodes.map(() => [0, 1]),
	);
});

test("mark-all-read does not round a snowflake", async (t) => {
	const [redis, user] = [connect(t), 102];
	await applyEvent(
		redis,
		createEvent("posted", user, "a", 1234567890123456789n),
	);
	const shown = await listBadges(redis, user);
	assert.deepEqual(shown, [["a", 1, "1234567890123456789"]]);
	await applyEvent(
		redis,
		createEvent("posted", user, "a", 1234567890123456790n),
	);
	await markAllRead(redis, user, shown);
	assert.equal(await getTotal(redis, user), 1);
	const numberClient = connect(t, { stringNumbers: false });
	await assert.rejects(listBadges(numberClient, user), /stringNumbers/);
});

test("applications with different key prefixes share nothing", async (t) => {
	const plain = connect(t);
	const shop = connect(t, { keyPrefix: "shop:" });
	const chat = connect(t, { keyPrefix: "chat:" });
	for (const user of range(10).map((i) => 200 + i)) {
		await applyEvent(shop, createEvent("posted", user, "a", 1));
		await applyEvent(shop, createEvent("posted", user, "a", 2));
		await applyEvent(chat, createEvent("posted", user, "a", 1));
		const totals = [shop, chat, plain].map((redis) => getTotal(redis, user));
		assert.deepEqual(await Promise.all(totals), [2, 1, 0]);
		// The client's own commands find the same key.
		assert.equal(await shop.exists(`inbox:${user}`), "1");
	}
});
