// Measures requests per second from end to end, with the module and with a Lua script on the same
// client. Each caller waits for a reply before it calls again. `make bench-clients` runs this.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { Redis } from "ioredis";
import { applyEvent } from "./unread.js";

const CALLER_COUNT = 200;
const USER_COUNT = 5000;
const REQUEST_COUNT = 40_000;
const ITERATION_COUNT = Number(process.env.ROUNDS || 7);
const INITIAL_BALANCE = 1_000_000;

/** @typedef {(redis: Redis, user: number, id: string) => Promise<unknown>} Request */

/** @type {(redis: Redis, name: string) => Promise<string>} */
async function loadScript(redis, name) {
	const file = new URL(`../../benches/lua/${name}`, import.meta.url);
	return String(await redis.script("LOAD", readFileSync(file, "utf8")));
}

/**
 * Creates each user's keys, and returns the module's request and the script's for each job.
 * @type {(redis: Redis) => Promise<Record<string, Request[]>>}
 */
async function prepareJobs(redis) {
	const debit = await loadScript(redis, "debit.lua");
	const debitOnce = await loadScript(redis, "debit_once.lua");
	const post = await loadScript(redis, "inbox_post.lua");
	for (let user = 0; user < USER_COUNT; user++) {
		await redis.set(`counter:${user}`, INITIAL_BALANCE);
		await redis.call("QUOTA.OPEN", `account:${user}`);
		await redis.call("QUOTA.GRANT", `account:${user}`, "plan", INITIAL_BALANCE);
	}
	return {
		"A debit": [
			(redis, user) => redis.call("QUOTA.REMAINDECR", `counter:${user}`, 1),
			(redis, user) => redis.evalsha(debit, 1, `counter:${user}`, 1),
		],
		"An idempotent charge": [
			(redis, user, id) => redis.call("QUOTA.CHARGE", `account:${user}`, 1, id),
			(redis, user, id) =>
				redis.evalsha(debitOnce, 2, `counter:${user}`, `id:${id}`, 1, 3600),
		],
		"A post to an inbox": [
			(redis, user, seq) =>
				applyEvent(redis, { kind: "posted", user, conversation: "a", seq }),
			(redis, user, seq) =>
				redis.evalsha(post, 2, `counts:${user}`, `ids:${user}`, "a", seq),
		],
	};
}

let sentCount = 0;

/** @type {(redis: Redis, request: Request) => Promise<number>} */
async function measureRate(redis, request) {
	const last = sentCount + REQUEST_COUNT;
	const runCaller = async () => {
		while (sentCount < last) {
			sentCount++;
			await request(redis, sentCount % USER_COUNT, `${sentCount}`);
		}
	};
	const start = performance.now();
	await Promise.all(Array.from({ length: CALLER_COUNT }, runCaller));
	return (REQUEST_COUNT * 1000) / (performance.now() - start);
}

/**
 * Alternates the module and Lua, and returns their medians and the ratio as table cells.
 * @type {(redis: Redis, requests: Request[]) => Promise<string>}
 */
async function compareWithLua(redis, requests) {
	/** @type {number[][]} */
	const rates = requests.map(() => []);
	for (let i = 0; i < ITERATION_COUNT; i++) {
		for (const [variant, request] of requests.entries()) {
			rates[variant].push(await measureRate(redis, request));
		}
	}
	const [module, lua] = rates.map(
		(samples) => samples.sort((a, b) => a - b)[ITERATION_COUNT >> 1],
	);
	return `${module.toFixed()} | ${lua.toFixed()} | ${(module / lua).toFixed(1)}`;
}

const address = process.env.REDIS_NODES;
assert(address, "REDIS_NODES must be the address of an empty server");
const redis = new Redis(address, { enableAutoPipelining: true });
try {
	for (const [job, requests] of Object.entries(await prepareJobs(redis))) {
		const cells = await compareWithLua(redis, requests);
		console.log(`| ioredis, pipelined | ${job} | ${cells} |`);
	}
} finally {
	redis.disconnect();
}
