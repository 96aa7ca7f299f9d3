// Unread badges, fed by a queue that may repeat and reorder its events. Concurrent calls are pipelined.
//
// Ids stay strings, as a JavaScript number would round a snowflake. So the client needs
// the option `stringNumbers: true`.

import { Command } from "ioredis";

/**
 * @typedef {import("ioredis").Redis | import("ioredis").Cluster} Client
 *
 * @typedef {object} Event
 * @property {keyof typeof COMMANDS} kind "read" covers every message up to `seq`.
 * @property {number} user
 * @property {string} conversation
 * @property {string} seq The message's id. Ids rise with time, and may have gaps.
 */

const COMMANDS = {
	posted: "UNREAD.POST",
	read: "UNREAD.READ",
	removed: "UNREAD.REMOVE",
};
const MAX_CONVERSATIONS_PER_CALL = 1000;

/** @type {WeakSet<Client>} */
const pipeliningClients = new WeakSet();

// ioredis finds a command's keys in its own list of Redis's commands. For any other
// command it leaves out `keyPrefix`, and a cluster client picks a shard at random.
class InboxCommand extends Command {
	getKeys() {
		return [String(this.args[0])];
	}
}

/**
 * Buffers what is written in this turn of the event loop, so that concurrent calls share one system
 * call for each server. `enableAutoPipelining` cannot do this: it skips `sendCommand`, and in a
 * cluster it sends a batch of unknown commands to a random shard.
 * @type {(redis: Client) => void}
 */
function pipelineWrites(redis) {
	if (pipeliningClients.has(redis)) {
		return;
	}
	pipeliningClients.add(redis);
	const nodes = "nodes" in redis ? redis.nodes() : [redis];
	// A node that has yet to connect has no stream.
	const streams = nodes.flatMap((node) => node.stream ?? []);
	for (const stream of streams) {
		stream.cork();
	}
	setImmediate(() => {
		pipeliningClients.delete(redis);
		for (const stream of streams) {
			stream.uncork();
		}
	});
}

/** @type {(redis: Client, name: string, user: number, args?: string[]) => Promise<any>} */
async function sendInboxCommand(redis, name, user, args = []) {
	const key = `${redis.options.keyPrefix ?? ""}inbox:${user}`;
	pipelineWrites(redis);
	return redis.sendCommand(
		new InboxCommand(name, [key, ...args], { replyEncoding: "utf8" }),
	);
}

/**
 * Applies an event, and returns the user's total.
 * @type {(redis: Client, event: Event) => Promise<number>}
 */
export async function applyEvent(redis, { kind, user, conversation, seq }) {
	const [total] = await sendInboxCommand(redis, COMMANDS[kind], user, [
		conversation,
		seq,
	]);
	return Number(total);
}

/** @type {(redis: Client, user: number) => Promise<number>} */
export const getTotal = async (redis, user) =>
	Number(await sendInboxCommand(redis, "UNREAD.GET", user));

/**
 * Returns the conversations with unread messages, each with its count and its latest id.
 * @type {(redis: Client, user: number) => Promise<Badge[]>}
 * @typedef {[conversation: string, unread: number, latest: string]} Badge
 */
export async function listBadges(redis, user) {
	/** @type {[string, string, string | number][]} */
	const rows = await sendInboxCommand(redis, "UNREAD.LIST", user);
	return rows.map(([conversation, unread, latest]) => {
		if (typeof latest !== "string") {
			throw new Error(
				`id ${latest} is a number: set the client option stringNumbers: true`,
			);
		}
		return [conversation, Number(unread), latest];
	});
}

/**
 * Marks as read every message that `shown` counted. A message that has arrived since stays unread.
 * @type {(redis: Client, user: number, shown: Badge[]) => Promise<void>}
 */
export async function markAllRead(redis, user, shown) {
	for (let i = 0; i < shown.length; i += MAX_CONVERSATIONS_PER_CALL) {
		const batch = shown.slice(i, i + MAX_CONVERSATIONS_PER_CALL);
		const args = batch.flatMap(([name, , latest]) => [name, latest]);
		await sendInboxCommand(redis, "UNREAD.READ", user, args);
	}
}
