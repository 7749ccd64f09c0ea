// @ts-check
/**
 * dsh-mcp's adapter inside DeepSeek Harness (DSH).
 *
 * It knows DSH's API and enforces what only it can see. Queues, policy and argument checking
 * belong to dsh_mcp.py. In the order of the file:
 *
 *   Records     what dsh_mcp.py sends, and what is reported back
 *   Helpers     errors, timers, files and paths
 *   Versions    what differs between DSH's releases
 *   Providers   the config's providers, the model catalog, and what a model server reports
 *   Sessions    opening and releasing DSH sessions
 *   Spending    what a run costs: its budget, its loops, and the start that its requests share
 *   Replies     validating and metering a model's reply
 *   Compaction  fitting a request into a small context window
 *   Prompts     the system prompt and the tool schemas
 *   Runs        one prompt, from its delivery until nothing of it is left running
 *   Verdicts    the tool that a review ends with
 *   Listeners   DSH's events, approvals and questions, folded into runs
 *   Sandboxes   a task's mounts, in the words of each of DSH's sandboxes
 *   Hooks       holding DSH's shell, file tools and search to a task's sandbox
 *   Transport   applying a task's timeout and context window to DSH's model adapters
 *   Guards      vetoes on providers, tools and file writes
 *   Operations  the table of what dsh_mcp.py may ask
 *   Server      loopback HTTP and the proof that admits a caller
 *   Entry point
 *
 * An uncaught exception or unhandled rejection here ends all of DSH, so every timer, listener
 * and background promise goes through `contained`.
 */
import { isUtf8 } from "node:buffer";
import { spawnSync } from "node:child_process";
import { createHash, createHmac, randomUUID } from "node:crypto";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import os from "node:os";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { isDeepStrictEqual } from "node:util";

export const name = "dsh-mcp";

/** This file as DSH loaded it. DSH does not notice later edits. */
const CODE = createHash("sha256")
  .update(fs.readFileSync(fileURLToPath(import.meta.url)))
  .digest("hex");
/** As in dsh_mcp.py. */
const CHAT_PREFIX = "codex-mcp-";
const DEFAULT_PORT = 43129;
const DEEPSEEK_PROVIDER = "deepseek-official";
const MAX_BODY_BYTES = 8 << 20;
const MAX_STRANGERS = 256;
const MAX_CHECK_OUTPUT_BYTES = 1 << 20;
const KEPT_MESSAGES = 7;
const MAX_LINKS = 40;
const BOM = "\ufeff";
/** Opens a file on Linux only to name it. */
const O_PATH = 0o10000000;
const PARTIAL_REPLY_CHARS = 20_000;
const REQUEST_TIMEOUT_MS = 10_000;
const WATCH_MS = 30_000;
const PROGRESS_MS = 400;
/** A job, subagent or goal wakes its session a moment after everything has looked idle. */
const QUIET_MS = 250;
/** A job that outlasts the worker's last words by this long is taken for one that it left running. */
const JOB_GRACE_MS = 5000;
/** A provider's Retry-After is waited for up to this. */
const MAX_RETRY_AFTER_MS = 600_000;
/** Of one line in a run's log. dsh_mcp.py hides secrets in it before it cuts it shorter. */
const LOG_LINE_CHARS = 1000;
/** A finished session stays loaded this long, for a repair or a quick follow-up. */
const RELEASE_MS = 1000;
/** Runs outlive a reload of the plugin by this long. dsh_mcp.py waits longer before giving up. */
const RELOAD_MS = 3000;
/** An own host that nobody greets has lost its starter. */
const ORPHAN_MS = 10_000;
const SHUTDOWN_TIMEOUT_MS = 2000;
/** The longest delay that a timer accepts. */
const MAX_TIMER_MS = 2 ** 31 - 1;
/** Windows refuses to move or delete a file while another program, such as a virus scanner, has it open. */
const LOCKED_FILE_WAIT_MS = 2000;

// ---- Records -----------------------------------------------------------------------------------

/**
 * @typedef {any} Dsh A context, service, agent or event of DSH, whose types a plugin cannot import.
 * @typedef {import("node:net").Socket} Socket
 * @typedef {{provider: string, model: string, reasoningEffort?: string}} Selection
 *
 * @typedef {object} Row The plugin's entry in a DSH patch file.
 * @property {string} stateDir
 * @property {number} [port]
 * @property {string[]} [allowedProviders]
 * @property {{portFile: string, idleExitMs: number, stamp: string}} [own] Set on the bridge's own host.
 *
 * @typedef {object} ProviderDefinition An entry of `providers` in the config.
 * @property {string} baseUrl
 * @property {string} api
 * @property {string | null} keyEnv
 * @property {Record<string, {contextWindow: number | null, maxOutputTokens: number | null}>} models
 *
 * @typedef {object} Chat
 * @property {string} id
 * @property {string} cwd
 * @property {string} title
 * @property {string} project A project id, or empty.
 * @property {Selection} selection
 * @property {boolean} readOnly
 * @property {boolean} fresh DSH has never been asked to make this session.
 *
 * @typedef {object} Mount What a task finds at a path. `Mount` in dsh_mcp.py explains the kinds.
 * @property {"hide" | "read" | "write" | "private" | "layer" | "link"} kind
 * @property {string} at
 * @property {string} source
 * @property {string} upper
 * @property {string} work
 *
 * @typedef {object} Sandbox
 * @property {Mount[]} mounts Outermost first.
 * @property {boolean} network
 * @property {boolean} readOnly
 * @property {boolean} tighten False where this machine's sandbox has refused the bridge's rules.
 * @property {Record<string, string | null>} env
 * @property {string} prelude Goes before each command.
 * @property {string} codePage The encoding besides UTF-8 in which programs write here, if there is one.
 * @property {string} scratch The real directory outside the workspace in which file tools may write, or empty.
 * @property {boolean} [busy] A command has its layers mounted.
 *
 * @typedef {{box: Sandbox, mounts: Mount[], cwd: string, ownsLayers: boolean, held: number[], kind?: string}} Command
 *
 * @typedef {object} Budget
 * @property {string} id Runs with the same one spend it together.
 * @property {number} tokens
 * @property {Record<string, number>} spent By run id.
 *
 * @typedef {object} Limits
 * @property {Sandbox} sandbox
 * @property {string[]} tools The allowlist.
 * @property {boolean} compact Whether to send the shortest system prompt and tool schemas.
 * @property {boolean} [isTrial] No tool call runs, so the rest of these limits may be left out.
 * @property {[string, string]} allow Source and flags of the pattern for writable paths.
 * @property {string[]} protect Paths that no file tool may write, approved or not.
 * @property {number} toolErrors How many to keep.
 * @property {number} deadline Milliseconds since the epoch.
 * @property {number} slowMs A model request that takes longer holds the run up.
 * @property {Budget} budget
 * @property {string[]} subjects For a review, the tasks that its findings may name.
 *
 * @typedef {{id: string, kind: "approval" | "question", text: string}} Request
 * @typedef {{approve: boolean, findings: {task: string, text: string}[]}} Verdict
 * @typedef {{kind: string, message?: string, code?: string, status?: number}} Ending
 *
 * @typedef {object} Report What dsh_mcp.py learns about a run.
 * @property {number} version
 * @property {number} events
 * @property {number} activeAt
 * @property {string} phase
 * @property {string} tool
 * @property {string} step The latest line of its log.
 * @property {string} retrying
 * @property {boolean} heldUp Its provider is slow or failing just now.
 * @property {number} steers
 * @property {number} approvals
 * @property {{input: number, output: number, cached: number, estimated: number}} tokens `estimated` counts requests.
 * @property {string[]} messages
 * @property {string[]} toolErrors
 * @property {number} toolErrorCount
 * @property {string[]} written
 * @property {Request | null} request
 * @property {Verdict | null} verdict
 * @property {Ending | null} end
 *
 * @typedef {object} Bridge The state of one state folder. It outlives reloads of the plugin.
 * @property {Dsh} ctx DSH's root context.
 * @property {Row} row
 * @property {Map<string, Run>} runs By run id.
 * @property {Map<string, Run>} active By session id.
 * @property {Map<string, {dispose: () => Promise<void>, timer?: NodeJS.Timeout}>} handles
 * @property {Map<string, Promise<void>>} releases
 * @property {Map<string, Map<string, Dsh[]>>} observations The file versions seen by recent sessions, by id and path.
 * @property {Map<string, {abort: AbortController, done: Promise<unknown>}>} checks
 * @property {Map<string, string>} titles
 * @property {WeakSet<object>} reviewers The agents that have the verdict tool.
 * @property {WeakMap<object, Set<string>>} hooked The names of the methods that it has wrapped, by their owner.
 * @property {Map<string, {definition: ProviderDefinition, fiber: Dsh, unregister: () => void}>} providers By id.
 * @property {Promise<void>} providerUpdate The latest change to `providers`.
 * @property {symbol} mark The key under which a command's sandbox travels in DSH's policy.
 * @property {{version: string, fingerprint: string}} identity As it was when DSH started.
 * @property {NodeJS.Timeout} [unloaded]
 */

// ---- Helpers -----------------------------------------------------------------------------------

/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {Dsh[]} content */
const textOf = (content) => content.map((block) => (block.type === "text" ? block.text : "")).join("");

/** Run `work`, and report a failure where it would otherwise end DSH. @param {() => unknown} work */
async function contained(work) {
  try {
    await work();
  } catch (error) {
    console.error(`dsh-mcp: ${messageOf(error)}`);
  }
}

/** @param {number} ms @param {() => unknown} work */
const later = (ms, work) => setTimeout(() => contained(work), ms);

/** Outlast a program that has a file open, which on Windows locks it. @param {() => void} action */
async function patiently(action) {
  for (const deadline = Date.now() + LOCKED_FILE_WAIT_MS; ; await sleep(20)) {
    try {
      return action();
    } catch (error) {
      const locked = process.platform === "win32" && /^(EPERM|EBUSY)$/.test(/** @type {Dsh} */ (error).code);
      if (!locked || Date.now() > deadline) throw error;
    }
  }
}

/** @param {string} file @param {string} text */
async function writeWhole(file, text) {
  fs.writeFileSync(`${file}.tmp`, text);
  await patiently(() => fs.renameSync(`${file}.tmp`, file));
}

/** `file` relative to `folder`, or undefined when outside it. @param {string} folder @param {string} file */
function within(folder, file) {
  const parts = path.relative(folder, file).split(path.sep);
  return parts[0] === ".." || path.isAbsolute(parts.join(path.sep)) ? undefined : parts.join("/");
}

/** The same question for two normalised paths, which is asked often. @param {string} folder @param {string} file */
function holds(folder, file) {
  const [outer, inner] = path.sep === "/" ? [folder, file] : [folder.toLowerCase(), file.toLowerCase()];
  return (inner + path.sep).startsWith(outer.endsWith(path.sep) ? outer : outer + path.sep);
}

/** What is at a path, without following a link there. @param {string} file */
function entryAt(file) {
  try {
    return fs.lstatSync(file);
  } catch {
    return undefined;
  }
}

/** A path without links, whether or not its last parts exist. @param {string} file @returns {string} */
function realPath(file) {
  try {
    return fs.realpathSync.native(file);
  } catch {
    return path.dirname(file) === file ? file : path.join(realPath(path.dirname(file)), path.basename(file));
  }
}

/** @param {Bridge} bridge @param {string} key @returns {Dsh} */
function service(bridge, key) {
  const found = bridge.ctx.get(key);
  if (!found) throw new Error(`this DSH has no "${key}" service; use its web or desktop profile, or update dsh-mcp`);
  return found;
}

/** @param {string} text @returns {Dsh} The parsed value, or undefined if `text` is not JSON. */
function tryParseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

/** `text` with its middle replaced by a notice. @param {string} text @param {number} length @param {string} notice */
function truncateMiddle(text, length, notice) {
  const half = Math.floor(length / 2);
  return `${text.slice(0, half)}\n${notice}\n${text.slice(text.length - half)}`.toWellFormed();
}

// ---- Versions -----------------------------------------------------------------------------------
// Each difference between DSH's releases is detected here by its feature, never by a version number.

/** `fs/delete-intent` came with the `apply_patch` tool. */
const WRITE_INTENT_EVENTS = ["fs/write-intent", "fs/edit-intent", "fs/delete-intent"];
/** `agent/request-finish` follows every attempt, and has replaced `agent/request-error`. */
const REQUEST_END_EVENTS = ["agent/request-error", "agent/request-finish"];

/** @param {Dsh} payload Of one of REQUEST_END_EVENTS. */
const getRequestFailure = (payload) => payload.failure ?? payload.reason?.failure;

/**
 * Replace one version of a file. Later releases refuse the bare intent, and take it inside their options.
 * @param {(options: object) => Promise<Dsh>} write @param {string} version
 */
function replaceFileVersion(write, version) {
  const intent = { kind: "replaceIfVersion", version };
  return write(intent).catch((/** @type {Dsh} */ error) => {
    if (error.code !== "FS_INVALID_ARGUMENT") throw error;
    return write({ expected: intent, createMode: 0o644 });
  });
}

/** @param {Dsh} ctx */
const getRootContext = (ctx) => ctx[Symbol.for("cordis.root")] ?? ctx.root;

/**
 * Set one session's model. The controller's `selectModel` would also overwrite the user's default model.
 * @param {Bridge} bridge @param {Dsh} agent @param {Selection} selection
 */
function selectModel(bridge, agent, selection) {
  if (agent.model?.select) return agent.model.select(selection);
  return service(bridge, "sessionController").agents.selectForNextRequest(agent, selection);
}

/** Kill a session's jobs and subagents. @param {Bridge} bridge @param {string} sessionId */
const stopSessionActivity = (bridge, sessionId) =>
  bridge.ctx.parallel("workspace/session-stop", { sessionId, sessionIds: [sessionId] });

/** @param {Bridge} bridge @param {Dsh} project @returns {string} */
function getProjectDirectory(bridge, project) {
  const { environments } = service(bridge, "workspaceRegistry");
  return environments ? environments.mainDirectory(project.defaultEnvironmentId) : project.path;
}

/** DSH's version, and a digest that changes with its program or with this file. @param {Dsh} ctx */
function identifyDsh(ctx) {
  const { version } = JSON.parse(fs.readFileSync(ctx.get("profileContext").installAnchor, "utf8"));
  const programFiles = [process.execPath, process.argv[1] ?? ""].map((file) => [file, entryAt(file)?.size]);
  const fingerprint = createHash("sha256").update(JSON.stringify([version, programFiles, CODE]));
  return { version, fingerprint: fingerprint.digest("hex") };
}

// ---- Providers ----------------------------------------------------------------------------------
// DSH reads its providers from one row, which a patch can only replace whole. So each provider of the
// config gets an instance of DSH's own adapter plugin, and the user's row stays as it is.

const ADAPTER_PACKAGE = "@deepseek-ai/dsh-llm-pi-ai";
/** An extra instance must not use or provide these services, which belong to the instance of the user's row. */
const ISOLATED_SERVICES = ["llm", "settings", "authorization", "piAiProviders"];
const SERVER_QUERY_TIMEOUT_MS = 8000;
const MODEL_LOAD_TIMEOUT_MS = 300_000;
/** DSH's own defaults grow with its releases, past what most APIs accept. */
const DEFAULT_MODEL_LIMITS = { defaultContextWindow: 262_144, defaultMaxTokens: 32_768 };
/** DSH refuses a provider with neither a key nor this header. A local server may buffer a tool call for minutes. */
const KEYLESS_SETTINGS = { headers: { Authorization: "Bearer none" }, streamIdleTimeoutMs: MAX_TIMER_MS };

/** A provider in the format of DSH's settings. @param {ProviderDefinition} definition */
function buildProviderProfile({ baseUrl, api, keyEnv, models }) {
  // Only OpenAI's own hosts require `max_completion_tokens`, and most other servers ignore it.
  const isOpenAi = /\.(openai|azure)\.com$/.test(new URL(baseUrl).hostname);
  const compat = { maxTokensField: "max_tokens", supportsStore: false };
  return {
    api,
    baseURL: baseUrl,
    ...DEFAULT_MODEL_LIMITS,
    ...(keyEnv ? { apiKeyEnv: keyEnv } : KEYLESS_SETTINGS),
    ...(api === "openai-completions" && !isOpenAi && { compat }),
    models: Object.entries(models).map(([id, { contextWindow, maxOutputTokens }]) => ({
      id,
      ...(contextWindow && { contextWindow }),
      ...(maxOutputTokens && { maxTokens: maxOutputTokens }),
    })),
  };
}

/**
 * Start an instance of the adapter plugin for one provider, and return its fiber and its adapter.
 * @param {Bridge} bridge @param {string} id @param {ProviderDefinition} definition
 */
async function createAdapter(bridge, id, definition) {
  const plugin = await service(bridge, "loader").import(ADAPTER_PACKAGE);
  let scope = bridge.ctx;
  for (const key of ISOLATED_SERVICES) scope = scope.isolate(key);
  /** @type {Dsh} */
  let adapter;
  scope.provide("llm", {
    registerAdapter: (/** @type {string[]} */ _ids, /** @type {Dsh} */ created) => void (adapter = created),
    registerConfigurableProviders() {},
    registerModelDiscovery() {},
  });
  const fiber = scope.plugin(plugin, { providers: { [id]: buildProviderProfile(definition) } });
  await fiber; // Only in some releases does it resolve to itself.
  if (!adapter) throw new Error(`DSH did not accept the config's provider "${id}"`);
  return { fiber, adapter };
}

/**
 * Register, replace or remove providers until DSH has exactly `definitions` besides its own.
 * @param {Bridge} bridge @param {Record<string, ProviderDefinition>} definitions
 */
async function updateProviders(bridge, definitions) {
  const llm = service(bridge, "llm");
  for (const id of new Set([...Object.keys(definitions), ...bridge.providers.keys()])) {
    const previous = bridge.providers.get(id);
    const definition = definitions[id];
    if (isDeepStrictEqual(previous?.definition, definition)) continue;
    if (!previous && llm.listProviders().some((/** @type {Dsh} */ provider) => provider.id === id)) {
      throw new Error(`its settings already define the provider "${id}"; give the config's provider another id`);
    }
    const created = definition && (await createAdapter(bridge, id, definition));
    previous?.unregister();
    bridge.providers.delete(id);
    if (created) {
      const unregister = llm.registerAdapter([id], created.adapter);
      bridge.providers.set(id, { definition, fiber: created.fiber, unregister });
    }
    await previous?.fiber.dispose();
  }
}

/**
 * `updateProviders`, one call at a time.
 * @param {Bridge} bridge @param {Record<string, ProviderDefinition>} definitions
 */
function defineProviders(bridge, definitions) {
  const update = () => updateProviders(bridge, definitions);
  bridge.providerUpdate = bridge.providerUpdate.then(update, update);
  return bridge.providerUpdate;
}

/**
 * A provider's settings, and the variables that DSH reads if they name no key or address.
 * @param {Bridge} bridge @param {string} id @returns {{settings: Dsh, defaultVariables: string[]}}
 */
function getProviderSettings(bridge, id) {
  const defined = bridge.providers.get(id);
  if (defined) return { settings: buildProviderProfile(defined.definition), defaultVariables: [] };
  /** @type {Dsh[]} */
  const directory = service(bridge, "llm").listConfigurableProviders();
  const { settingsNs, settingsPath, nativeAuth, baseURLEnv } = directory.find(({ provider }) => provider === id) ?? {};
  const row = [...service(bridge, "loader").entries()].find((entry) => entry.options.id === settingsNs);
  let settings = row?.options.config;
  for (const key of settingsPath ?? []) settings = settings?.[key];
  const defaults = id === DEEPSEEK_PROVIDER ? { apiKeyEnv: "DEEPSEEK_API_KEY" } : {};
  return { settings: { ...defaults, ...settings }, defaultVariables: nativeAuth?.env.concat(baseURLEnv ?? []) ?? [] };
}

/**
 * A provider with its models, of which it lists none while its key is missing.
 * @param {Dsh} llm @param {Dsh} provider
 */
async function describeProvider(llm, { id, name: displayName }) {
  try {
    const models = [];
    for (const model of await llm.listModels(id)) {
      const { reasoning, context } = await llm.resolveModelInfo(id, model.id);
      models.push({ id: model.id, name: model.name, reasoning, contextWindow: context?.contextWindow });
    }
    return { id, name: displayName, models };
  } catch (error) {
    return { id, name: displayName, models: [], message: messageOf(error) };
  }
}

/** @param {Bridge} bridge */
async function buildCatalog(bridge) {
  const llm = service(bridge, "llm");
  /** @type {Dsh[]} */
  const providers = await Promise.all(
    llm.listProviders().map((/** @type {Dsh} */ each) => describeProvider(llm, each)),
  );
  /** @type {Record<string, string>} */
  const keyVariables = {};
  /** @type {Record<string, string[]>} */
  const variables = {};
  for (const { id } of providers) {
    const { settings, defaultVariables } = getProviderSettings(bridge, id);
    if (typeof settings.apiKeyEnv === "string") keyVariables[id] = settings.apiKeyEnv;
    variables[id] = defaultVariables;
  }
  return {
    default: service(bridge, "agentDefaultModel").currentSelection(),
    groups: providers.filter(({ models }) => models.length > 0),
    failures: providers.filter(({ message }) => message),
    providers: providers.map(({ id }) => id).sort(),
    keyVariables,
    variables,
  };
}

/** Ollama lists a model with its tag. @param {string} listedId @param {string} model */
const isSameModel = (listedId, model) => listedId === model || listedId === `${model}:latest`;

/** @typedef {(route: string, body?: object, timeoutMs?: number) => Promise<{status: number, json: Dsh}>} ServerQuery */

/**
 * What an Ollama reports of a model. Its context window is known only once it is loaded.
 * @param {ServerQuery} query @param {string} model
 */
async function inspectOllama(query, model) {
  const capabilities = (await query("../api/show", { model })).json?.capabilities;
  if (!Array.isArray(capabilities)) return undefined;
  await query("../api/generate", { model }, MODEL_LOAD_TIMEOUT_MS);
  /** @type {Dsh[]} */
  const loadedModels = (await query("../api/ps")).json?.models ?? [];
  const loaded = loadedModels.find((each) => isSameModel(each.name, model));
  return { software: "Ollama", supportsTools: capabilities.includes("tools"), contextWindow: loaded?.context_length };
}

/** What a llama.cpp reports of a model. @param {ServerQuery} query @param {string} model */
async function inspectLlamaCpp(query, model) {
  const { json } = await query(`../props?model=${encodeURIComponent(model)}`, undefined, MODEL_LOAD_TIMEOUT_MS);
  if (!json?.default_generation_settings) return undefined;
  return {
    software: "llama.cpp",
    supportsTools: json.chat_template_caps?.supports_tools,
    contextWindow: json.default_generation_settings.n_ctx,
    slots: json.total_slots,
  };
}

/**
 * Ask an OpenAI-compatible server about a model, with the key and the proxy that its requests use.
 * @param {Bridge} bridge @param {Selection} selection
 */
async function inspectServer(bridge, { provider, model }) {
  const { api, baseURL, apiKeyEnv, headers } = getProviderSettings(bridge, provider).settings;
  if (typeof baseURL !== "string" || !api?.startsWith("openai-")) return {};
  const key = apiKeyEnv && (await service(bridge, "credentials").resolve(apiKeyEnv))?.value;
  /** @type {ServerQuery} */
  const query = async (route, body, timeoutMs = SERVER_QUERY_TIMEOUT_MS) => {
    const response = await fetch(new URL(route, baseURL.replace(/\/*$/, "/")), {
      method: body ? "POST" : "GET",
      headers: { ...headers, ...(key && { Authorization: `Bearer ${key}` }) },
      body: body && JSON.stringify(body),
      redirect: "manual",
      signal: AbortSignal.timeout(timeoutMs),
    });
    return { status: response.status, json: tryParseJson(await response.text()) };
  };
  let listing;
  try {
    listing = await query("models");
  } catch (error) {
    const { cause } = /** @type {Dsh} */ (error);
    return { baseUrl: baseURL, connectionError: cause?.message || cause?.code || messageOf(error) };
  }
  /** @type {Dsh[]} */
  const entries = Array.isArray(listing.json?.data) ? listing.json.data : [];
  const entry = entries.find((each) => [each.id, ...(each.aliases ?? [])].some((id) => isSameModel(id, model)));
  const inspect = entry?.owned_by === "llamacpp" ? inspectLlamaCpp : inspectOllama;
  return {
    baseUrl: baseURL,
    listedModels: entries.map(({ id }) => String(id)),
    isListed: Boolean(entry),
    contextWindow: entry?.max_model_len ?? entry?.context_length,
    ...(entry && (await inspect(query, model).catch(() => undefined))),
  };
}

// ---- Sessions ----------------------------------------------------------------------------------
// A chat is one DSH session. It is loaded for a run, and let go soon after, to keep memory flat.

const MAX_SESSIONS_WITH_OBSERVATIONS = 256;

/**
 * DSH lets a session edit only a file version that it has seen, and forgets those on release, as during a check.
 * `load` restores them, so that a repair need not read each file again.
 * @param {Bridge} bridge @param {string} id @param {Dsh} target @param {Dsh} observation
 */
function recordObservation({ handles, observations }, id, target, observation) {
  if (!handles.has(id)) return;
  observations.set(id, (observations.get(id) ?? new Map()).set(target.targetKey, [target, observation]));
  const [oldestId] = observations.keys();
  if (observations.size > MAX_SESSIONS_WITH_OBSERVATIONS) observations.delete(oldestId);
}

/** Read a session's header and events, or undefined. @param {Bridge} bridge @param {string} id */
async function observe(bridge, id) {
  try {
    const seen = await service(bridge, "sessionQuery").observeSession(id, { projectionMode: "none" });
    const { header, events } = seen;
    seen[Symbol.dispose]();
    return { header, events };
  } catch (error) {
    if (/** @type {Dsh} */ (error).code === "SESSION_QUERY_SESSION_NOT_FOUND") return undefined;
    throw error;
  }
}

/**
 * Create or resume a session. The session controller would do both, but it never lets go of one.
 * @param {Bridge} bridge @param {Chat} chat
 */
async function load(bridge, chat) {
  const [agents, presets] = [service(bridge, "agents"), bridge.ctx.get("agentPresets")];
  const setup = async (/** @type {Dsh} */ scope) => void (await presets?.mount(scope, "standard"));
  const options = { agentOptions: chat.selection, setup };
  const known = !chat.fresh && (await observe(bridge, chat.id));
  const meta = { cwd: chat.cwd, ...(presets && { agentPreset: "standard" }) };
  const handle = await (known
    ? agents.resume({ resumeSessionId: chat.id, ...options })
    : agents.create({ sessionId: chat.id, meta, ...options }));
  // A UI drops a released session from its list, so only the own host releases.
  if (bridge.row.own) bridge.handles.set(chat.id, { dispose: handle.dispose });
  for (const [target, observation] of bridge.observations.get(chat.id)?.values() ?? []) {
    bridge.ctx.emit("fs/observed", target, observation, { agent: handle.agent });
  }
  if (!known) {
    // A title set before the first prompt also spares the model a title request.
    await service(bridge, "sessionController").rename({ sessionId: chat.id, title: chat.title });
    if (chat.project) await service(bridge, "workspaceRegistry").get(chat.project)?.attachSession(chat.id);
  }
  return handle.agent;
}

/** The chat's agent, loaded if need be. @param {Bridge} bridge @param {Chat} chat */
async function acquire(bridge, chat) {
  clearTimeout(bridge.handles.get(chat.id)?.timer);
  await bridge.releases.get(chat.id);
  return service(bridge, "agents").get(chat.id) ?? (await load(bridge, chat));
}

/**
 * Wait until the chat's agent is idle, and set it to the chat's model and sandbox.
 * @param {Bridge} bridge @param {Chat} chat @param {Dsh} agent
 */
async function open(bridge, chat, agent) {
  await agent.whenIdle();
  // Prompts parked by a crash or an error were reported as ended and must not run now.
  agent.inbox.clear();
  await selectModel(bridge, agent, chat.selection);
  service(bridge, "permissionPresets").set(agent.session, chat.readOnly ? "read-only" : "workspace-write");
  return agent;
}

/** Give back an idle session's memory and its writer lock. @param {Bridge} bridge @param {string} id */
function release(bridge, id) {
  const handle = bridge.handles.get(id);
  if (!handle) return;
  handle.timer = later(RELEASE_MS, () => {
    bridge.handles.delete(id);
    bridge.releases.set(
      id,
      contained(handle.dispose).then(() => void bridge.releases.delete(id)),
    );
  });
}

/**
 * The session that a subagent works for. A fork is the user's own.
 * @param {Bridge} bridge @param {string} id @returns {string}
 */
function ownerOf(bridge, id) {
  const header = bridge.ctx.get("sessions")?.get(id)?.header;
  return header?.origin === "subagent" ? ownerOf(bridge, header.parentSession) : id;
}

/** @param {Bridge} bridge @param {string} sessionId */
const isOurs = (bridge, sessionId) => Boolean(ownerOf(bridge, sessionId)?.startsWith(CHAT_PREFIX));

/** @param {Bridge} bridge @param {Dsh} agentOrSession */
const runOf = (bridge, agentOrSession) => bridge.active.get(ownerOf(bridge, agentOrSession?.id));

// ---- Spending ----------------------------------------------------------------------------------

/** A call is stale once it has given the same result this often. */
const STALE_AFTER = 3;
/** This many stale calls in a row are a loop. */
const LOOP_CALLS = 10;
/** A call that takes this long while a job runs is taken for a wait on that job. */
const WAIT_MS = 2000;

class LoopWatch {
  /** @type {Map<string, number>} */
  seen = new Map();
  stale = 0;

  /** A result's numbers are left out, as times and ids always differ. @param {Dsh} call @param {string} result */
  note({ name: tool, arguments: given }, result) {
    const key = createHash("sha256")
      .update(`${tool} ${given} ${result.replace(/\d+/g, "")}`)
      .digest("base64");
    const times = this.seen.get(key) ?? 0;
    this.seen.set(key, times + 1);
    this.stale = times >= STALE_AFTER ? this.stale + 1 : 0;
  }
}

/** Count a request's tokens, also against every run that shares the budget. @param {Run} run @param {Dsh} usage */
function charge({ bridge, id, report: { tokens }, limits }, usage) {
  tokens.input += (usage?.inputTokens ?? 0) + (usage?.cacheWriteTokens ?? 0);
  tokens.output += usage?.outputTokens ?? 0;
  tokens.cached += usage?.cacheReadTokens ?? 0;
  for (const { budget } of [...bridge.runs.values()].map((each) => each.limits)) {
    if (budget.id === limits.budget.id) budget.spent[id] = tokens.input + tokens.cached + tokens.output;
  }
}

/** Why a run may take no further step, if there is a reason. @param {Run} run @returns {Ending | undefined} */
function reasonToStop({ limits: { budget }, loops }) {
  if (Object.values(budget.spent).reduce((sum, each) => sum + each, 0) >= budget.tokens) return { kind: "budget" };
  return loops.stale >= LOOP_CALLS ? { kind: "loop" } : undefined;
}

// ---- Replies ------------------------------------------------------------------------------------
// Servers and small models break the protocol in a few common ways, which are corrected or retried here.

/** The failure code of a reply that DSH cannot use. `extendRetryPolicy` has it retried. */
const MALFORMED_RESPONSE = "MALFORMED_RESPONSE";
/** Splits text about as tokenizers do. It errs on the high side for prose. */
const TOKEN_PATTERN = / ?[A-Z]?[a-z]{1,7}| ?[A-Z]{1,3}| ?[!-/:-@[-`{-~]{1,2}|\s{1,8}|./gs;
const TOKENS_PER_MESSAGE = 8;
const TOKENS_PER_IMAGE = 1500;
/** A small model that misses the point of a trial request may otherwise write until its context is full. */
const MAX_TRIAL_REPLY_CHARS = 3000;

/** @param {string} text */
const estimateTextTokens = (text) => text.replace(TOKEN_PATTERN, ".").length;

/** @param {Dsh[]} messages */
function estimateMessageTokens(messages) {
  let count = messages.length * TOKENS_PER_MESSAGE;
  for (const block of messages.flatMap(({ content }) => content)) {
    if (block.type === "tool-call") count += TOKENS_PER_MESSAGE + estimateTextTokens(block.name + block.arguments);
    else count += block.type === "image" ? TOKENS_PER_IMAGE : estimateTextTokens(block.text ?? "");
  }
  return count;
}

/** @param {Dsh} request */
const estimateRequestTokens = ({ messages, tools }) =>
  estimateMessageTokens(messages) + estimateTextTokens(JSON.stringify(tools ?? []));

/** The size of a request as its provider counted it, or 0. @param {Dsh} usage */
const countInputTokens = (usage) =>
  (usage?.inputTokens ?? 0) + (usage?.cacheReadTokens ?? 0) + (usage?.cacheWriteTokens ?? 0);

/** @param {Dsh} value */
const getJsonType = (value) => (value === null ? "null" : Array.isArray(value) ? "array" : typeof value);

/**
 * Parse each string that `schema` gives another type, and drop optional properties that are null.
 * @param {Dsh} value @param {Dsh} schema @returns {Dsh}
 */
function coerceToSchema(value, schema) {
  const expectedType = schema?.type === "integer" ? "number" : schema?.type;
  if (typeof value === "string" && expectedType !== "string") {
    const parsed = tryParseJson(expectedType === "boolean" ? value.toLowerCase() : value);
    if (getJsonType(parsed) === expectedType) value = parsed;
  }
  if (Array.isArray(value)) return value.map((item) => coerceToSchema(item, schema?.items));
  if (getJsonType(value) !== "object" || !schema?.properties) return value;
  const entries = Object.entries(value).filter(([key, item]) => item !== null || schema.required?.includes(key));
  return Object.fromEntries(entries.map(([key, item]) => [key, coerceToSchema(item, schema.properties[key])]));
}

/** A tool call with the arguments that its tool expects. @param {Run} run @param {Dsh} request @param {Dsh} call */
function normalizeToolCall(run, request, call) {
  const parsed = tryParseJson(call.arguments);
  if (getJsonType(parsed) !== "object") return call;
  const schema = request.tools?.find((/** @type {Dsh} */ tool) => tool.name === call.name)?.parameters;
  const normalized = { ...getDefaultArguments(run, call.name), ...coerceToSchema(parsed, schema) };
  return isDeepStrictEqual(normalized, parsed) ? call : { ...call, arguments: JSON.stringify(normalized) };
}

/** @param {string} code @param {string} message */
const createFailureChunk = (code, message) => ({
  type: "finish",
  reason: { kind: "error", failure: { code, message } },
});

/**
 * Pass on a model's reply with valid tool calls, and charge for it. No event reports a compaction or a failed attempt.
 * @param {Run} run @param {Dsh} request @param {AsyncIterable<Dsh>} chunks
 */
async function* processReply(run, request, chunks) {
  let usage;
  let output = "";
  /** @type {string[]} As the model sent them, by block index. One of DSH's adapters completes truncated JSON. */
  const rawArguments = [];
  const isMalformed = (/** @type {string} */ text) => text.trim() && tryParseJson(text) === undefined;
  try {
    for await (const chunk of chunks) {
      output += chunk.text ?? chunk.argumentsDelta ?? "";
      if (chunk.type === "usage") usage = chunk.usage;
      if (chunk.argumentsDelta) rawArguments[chunk.index] = (rawArguments[chunk.index] ?? "") + chunk.argumentsDelta;
      if (chunk.block?.type === "tool-call") {
        yield { ...chunk, block: normalizeToolCall(run, request, chunk.block) };
      } else if (["stop", "tool-calls"].includes(chunk.reason?.kind) && rawArguments.some(isMalformed)) {
        yield createFailureChunk(MALFORMED_RESPONSE, "the arguments of the model's tool call are not valid JSON");
      } else {
        yield chunk;
      }
      if (run.limits.isTrial && output.length > MAX_TRIAL_REPLY_CHARS) {
        yield { type: "finish", reason: { kind: "max-tokens" } };
        return;
      }
    }
  } finally {
    if (output && !countInputTokens(usage)) {
      const inputTokens = Math.min(estimateRequestTokens(request), run.contextWindow);
      usage = { inputTokens, outputTokens: estimateTextTokens(output) };
      run.report.tokens.estimated += 1;
    }
    charge(run, usage);
  }
}

// ---- Compaction ---------------------------------------------------------------------------------
// In a small context window DSH never compacts, and caps each reply at one token. A server that gets
// too long a request may silently drop the task itself. So the plugin fits each request to the
// window: prompts stay whole, the oldest steps are removed, and long tool results are truncated.
// That needs no model request, and DSH's session log keeps everything.

/** DSH compacts by itself in a larger window. */
const MAX_WINDOW_WITHOUT_DSH_COMPACTION = 65_536;
const MAX_REPLY_RESERVE_TOKENS = 8192;
/** A request must have room for this many tokens of tool calls and results. */
const MIN_HISTORY_TOKENS = 300;
const MAX_LISTED_CALLS = 8;
const LISTED_CALL_CHARS = 60;
const TRUNCATION_NOTICE = "[The middle is omitted to fit the context window. Ask for less at a time.]";

/** @param {Dsh} message A tool result. @param {number} maxTokens */
function truncateToolResult(message, maxTokens) {
  const text = textOf(message.content);
  const tokenCount = estimateTextTokens(text);
  if (tokenCount <= maxTokens) return message;
  const truncated = truncateMiddle(text, (text.length * maxTokens) / tokenCount, TRUNCATION_NOTICE);
  return { ...message, content: [{ type: "text", text: truncated }] };
}

/**
 * Group each assistant message with its tool results, which share `maxResultTokens`.
 * @param {Dsh[]} messages @param {number} maxResultTokens
 */
function collectSteps(messages, maxResultTokens) {
  /** @type {number[][]} */
  const groups = [];
  for (const [index, { role }] of messages.entries()) {
    if (role === "assistant") groups.push([index]);
    if (role === "tool") groups.at(-1)?.push(index);
  }
  return groups.map((indexes) => {
    const [call, ...results] = indexes.map((index) => messages[index]);
    const truncated = [call, ...results.map((result) => truncateToolResult(result, maxResultTokens / results.length))];
    return { indexes, messages: truncated, tokenCount: estimateMessageTokens(truncated) };
  });
}

/**
 * How many of the oldest steps to remove. Steps go in batches, so that most requests extend the cached one before.
 * @param {number[]} tokenCounts @param {number} maxTokens
 */
function countRemovedSteps(tokenCounts, maxTokens) {
  let removedCount = 0;
  let total = 0;
  for (const [index, tokenCount] of tokenCounts.entries()) {
    total += tokenCount;
    if (total <= maxTokens) continue;
    while (removedCount < index && total > maxTokens / 2) total -= tokenCounts[removedCount++];
    if (total > maxTokens) total -= tokenCounts[removedCount++];
  }
  return removedCount;
}

/** The message that replaces removed steps. @param {Dsh[]} messages */
function createRemovalNotice(messages) {
  const calls = messages.flatMap(({ content }) => content).filter(({ type }) => type === "tool-call");
  const lines = calls.slice(-MAX_LISTED_CALLS).map((call) => describeCall(call).slice(0, LISTED_CALL_CHARS));
  // The model may never see this result otherwise, if the latest step alone is too long.
  const lastResult = messages.findLast(({ role }) => role === "tool");
  if (lastResult) lines.push(`which returned: ${textOf(lastResult.content).slice(0, 2 * LISTED_CALL_CHARS)}`);
  const text = ["Your earlier steps are omitted to fit the context window. The last of them were:", ...lines];
  return { role: "user", content: [{ type: "text", text: text.join("\n- ").toWellFormed() }] };
}

/**
 * Fit a request into `maxTokens`. `messages` is undefined if its prompts alone, `promptTokens`, leave no room.
 * @param {Dsh} request @param {number} maxTokens @returns {{messages?: Dsh[], promptTokens: number}}
 */
function compactRequest(request, maxTokens) {
  /** @type {Dsh[]} */
  const messages = [...request.messages];
  const prompts = messages.filter(({ role }) => role !== "assistant" && role !== "tool");
  const promptTokens = estimateRequestTokens({ ...request, messages: prompts });
  const historyTokens = maxTokens - promptTokens;
  if (historyTokens < MIN_HISTORY_TOKENS) return { promptTokens };
  const steps = collectSteps(messages, historyTokens / 2);
  const tokenCounts = steps.map(({ tokenCount }) => tokenCount);
  const removedSteps = steps.slice(0, countRemovedSteps(tokenCounts, historyTokens));
  for (const step of steps) {
    const isRemoved = removedSteps.includes(step);
    for (const [offset, index] of step.indexes.entries()) messages[index] = isRemoved ? null : step.messages[offset];
  }
  if (removedSteps.length > 0) {
    messages[steps[0].indexes[0]] = createRemovalNotice(removedSteps.flatMap((step) => step.messages));
  }
  return { messages: messages.filter(Boolean), promptTokens };
}

/**
 * Send a request that fits a small context window, and a smaller one if the server still finds it too long.
 * @param {Run} run @param {Dsh} request @param {(request: Dsh, replyTokens: number) => AsyncIterable<Dsh>} send
 */
async function* streamCompacted(run, request, send) {
  const { contextWindow } = run;
  const maxInputTokens = contextWindow - Math.min(contextWindow / 4, MAX_REPLY_RESERVE_TOKENS);
  let overflowMessage = "";
  for (;;) {
    const { messages, promptTokens } = compactRequest(request, maxInputTokens / run.tokenRatio);
    if (!messages) {
      const message =
        `the context window of ${request.provider}/${request.model} is too small: it has ${contextWindow} tokens, ` +
        `and the prompts and tools take about ${promptTokens} before any step or reply`;
      yield createFailureChunk("CONTEXT_TOO_SMALL", overflowMessage || message);
      return;
    }
    const estimate = estimateRequestTokens({ ...request, messages });
    let hasOutput = false;
    overflowMessage = "";
    for await (const chunk of send({ ...request, messages }, Math.floor(contextWindow - estimate * run.tokenRatio))) {
      hasOutput ||= chunk.type === "block-start";
      if (chunk.type === "usage") run.tokenRatio = Math.max(run.tokenRatio, countInputTokens(chunk.usage) / estimate);
      const failure = chunk.reason?.failure;
      if (failure?.code === "CONTEXT_WINDOW_EXCEEDED" && !hasOutput) overflowMessage = failure.message;
      else yield chunk;
    }
    if (!overflowMessage) return;
    run.tokenRatio = Math.max(run.tokenRatio, maxInputTokens / estimate) * 1.25;
  }
}

// ---- Prompts ------------------------------------------------------------------------------------
// DSH's own system prompt describes tools that a worker lacks, and grows with each release. A run gets
// a short one instead, and short descriptions of the tools that every worker uses.

const COMPACT_SYSTEM_PROMPT = "You are a coding agent. Use the tools to do the task. Paths are relative.";
const SYSTEM_PROMPT = `You are a coding agent. Your tools start in your workspace, so give paths relative to it.
Inspect files with read, grep and glob, not with the shell. Read a file before you change it, and prefer edit to write.
Check the exit code of every command, and investigate a failure before you go on.
Before you delete or move files, check what each path and variable expands to.
A result that says "[sandbox: ... denied]" is a policy decision, so do not work around it.
You are notified when a background job ends, so do not poll. Collect or kill every job before your final answer.`;
/** DSH's limit. A command that runs longer becomes a background job. */
const MAX_COMMAND_TIMEOUT_MS = 600_000;
const ESCALATION_PARAMETERS = {
  sandbox_permissions: "Only to retry a call that the sandbox denied. The user is asked",
  justification: "Required with sandbox_permissions: why, in one sentence",
};
const SHELL_PARAMETERS = {
  description: "What it does, in 5 to 10 words",
  timeoutMs: "After this time it goes on as a background job",
  workdir: "",
  run_in_background: "Return a job id at once",
  ...ESCALATION_PARAMETERS,
};

/**
 * Descriptions of DSH's tools and of the parameters that are shown. The compact form leaves out `extraParameters`.
 * @type {Record<string, {description: string, parameters: object, extraParameters?: object}>}
 */
const TOOL_DESCRIPTIONS = {
  read: {
    description: "Read a text file, with line numbers.",
    parameters: { file_path: "", offset: "First line, from 1", limit: "Line count" },
  },
  write: {
    description: "Create a file, or replace one that you have read.",
    parameters: { file_path: "", content: "" },
    extraParameters: ESCALATION_PARAMETERS,
  },
  edit: {
    description: "Replace exact text in a file that you have read.",
    parameters: { file_path: "", old_string: "", new_string: "" },
    extraParameters: { replace_all: "Otherwise old_string must occur exactly once", ...ESCALATION_PARAMETERS },
  },
  glob: {
    description: "Find files by a glob pattern.",
    parameters: { pattern: "" },
    extraParameters: { path: "The directory to search" },
  },
  grep: {
    description: "Search file contents by a regular expression.",
    parameters: { pattern: "", path: "" },
    extraParameters: { include: "One glob for the files to search, such as *.ts" },
  },
  bash: {
    description: "Run a bash command in a new shell.",
    parameters: { command: "" },
    extraParameters: SHELL_PARAMETERS,
  },
  pwsh: {
    description: "Run a PowerShell command in a new shell.",
    parameters: { command: "" },
    extraParameters: SHELL_PARAMETERS,
  },
  job_output: {
    description: "Read a background job's new output.",
    parameters: { job_id: "", wait: "Block until it ends or timeout_ms has passed", timeout_ms: "" },
  },
  job_kill: { description: "Stop a background job.", parameters: { job_id: "" } },
  read_image: { description: "View a PNG, JPEG, WebP or GIF file.", parameters: { file_path: "" } },
  skill: { description: "Load the instructions of a listed skill that matches the task.", parameters: { name: "" } },
  ask_user_question: {
    description: "Ask the user for a decision or for information without which you cannot go on.",
    parameters: { questions: "" },
  },
};

/** Arguments that DSH needs, and that a model may leave out. @param {Run} run @param {string} tool */
function getDefaultArguments({ limits }, tool) {
  if (tool !== "bash" && tool !== "pwsh") return {};
  // The compact form has no tool that waits for a background job.
  return { description: "Command", ...(limits.compact && { timeoutMs: MAX_COMMAND_TIMEOUT_MS }) };
}

/** A copy of a JSON Schema with no `description` keyword. @param {Dsh} schema @returns {Dsh} */
const stripDescriptions = (schema) =>
  JSON.parse(
    JSON.stringify(schema, (key, value) => (key === "description" && typeof value === "string" ? undefined : value)),
  );

/**
 * A tool's schema with our descriptions. Types and unknown required parameters are DSH's.
 * @param {Run} run @param {Dsh} tool
 */
function shortenToolSchema(run, tool) {
  const texts = TOOL_DESCRIPTIONS[tool.name];
  if (!texts) return tool;
  /** @type {Record<string, string>} */
  const descriptions = { ...texts.parameters, ...(run.limits.compact ? {} : texts.extraParameters) };
  const defaults = getDefaultArguments(run, tool.name);
  const required = (tool.parameters.required ?? []).filter((/** @type {string} */ key) => !(key in defaults));
  /** @type {Record<string, Dsh>} */
  const properties = {};
  for (const [key, schema] of Object.entries(tool.parameters.properties)) {
    const description = descriptions[key];
    if (description !== undefined)
      properties[key] = { ...stripDescriptions(schema), ...(description && { description }) };
    else if (required.includes(key)) properties[key] = schema;
  }
  return { ...tool, description: texts.description, parameters: { type: "object", properties, required } };
}

/** The allowed tools, less those that this model or workspace has no use for. @param {Run} run @param {Dsh} agent */
async function listUsableTools({ bridge, chat, limits }, agent) {
  const { provider, model } = chat.selection;
  const { inputModalities } = await service(bridge, "llm").resolveModelInfo(provider, model);
  const skills = bridge.ctx.get("agentPresets")?.serviceFor(agent, "skills") ?? bridge.ctx.get("skills");
  const hasSkills = limits.tools.includes("skill") && (await skills?.list({ cwd: chat.cwd, scope: agent }))?.length > 0;
  /** @type {Record<string, boolean>} */
  const isUsable = { read_image: inputModalities?.includes("image"), skill: hasSkills };
  return limits.tools.filter((tool) => isUsable[tool] ?? true);
}

/**
 * A provider bills the start that requests share at a fraction. So AGENTS.md and the skills go before the prompt.
 * @param {Run} run @param {Dsh} step
 */
function arrangeMessages({ limits }, step) {
  if (!step.messages) return step;
  const omittedKinds = ["time-context", ...(limits.tools.includes("skill") ? [] : ["skill-catalog"])];
  /** @type {Dsh[]} */
  const messages = step.messages.filter((/** @type {Dsh} */ { source }) => !omittedKinds.includes(source?.kind));
  const getRank = (/** @type {Dsh} */ { source }) =>
    /^(agent-instructions|skill-catalog)$/.test(source?.kind) ? 0 : 1;
  return { ...step, messages: messages.toSorted((one, other) => getRank(one) - getRank(other)) };
}

/**
 * A file tool's result names its file by the absolute path in the worktree, which a small model then miscopies.
 * Name it as the call did.
 * @param {Run} run @param {Dsh} exec @param {Dsh} result @param {Dsh} decision What later listeners made of `result`.
 */
function restoreCalledPath({ chat }, exec, result, decision) {
  const calledPath = exec.arguments?.file_path;
  const [first, ...rest] = decision.content ?? result.content;
  if (typeof calledPath !== "string" || decision.kind !== "accept" || "value" in decision || !first?.text)
    return decision;
  const text = first.text.replace(result.value?.path ?? path.resolve(chat.cwd, calledPath), () => calledPath);
  return { ...decision, content: [{ ...first, text }, ...rest] };
}

/** Set the system prompt and message order of a run's agent, and return what restores DSH's. @param {Run} run */
function installPrompt(run) {
  const { ctx } = run.agent;
  const text = run.limits.compact ? COMPACT_SYSTEM_PROMPT : SYSTEM_PROMPT;
  const removeSection = ctx.systemPrompt.section({ name, order: 0, text, complete: true, interpolate: false });
  // Added last and prepended, this listener sees the messages that all of DSH's own have added.
  const listener = async (/** @type {Dsh} */ _step, /** @type {Function} */ next) => arrangeMessages(run, await next());
  const removeListener = ctx.on("agent/pre-step", listener, { prepend: true });
  return () => {
    removeSection();
    removeListener();
  };
}

// ---- Runs --------------------------------------------------------------------------------------
// A run is what dsh_mcp.py calls a turn. To DSH it may be several, since a job, a subagent or a
// goal wakes a session again. So a run ends only when nothing of it is left, and then its report
// is written to a file, where it outlives both DSH and the runner.

class Run {
  /** @type {Dsh} Set once the prompt is about to be delivered. */
  agent;
  /** @type {Ending | undefined} How the newest turn ended. */
  turnEnd;
  /** @type {Ending | undefined} Why the bridge is stopping it. */
  stopReason;
  /** Running commands. Even one in the foreground is a job to DSH. */
  jobs = 0;
  /** Whether it ever had a subagent, a goal, or a job that outlasted a turn. */
  background = false;
  /** Prompts on their way into the session. */
  prompting = 0;
  /** @type {Map<string, {name: string, arguments: string, began: number}>} Open tool calls. */
  calls = new Map();
  loops = new LoopWatch();
  /** The model's context window, in tokens. */
  contextWindow = Infinity;
  /** The highest ratio so far of the provider's token count to the estimate. */
  tokenRatio = 1;
  /** @type {Promise<string[]> | undefined} */
  usableTools;
  restorePrompt = () => {};
  /** How often a reviewer has been reminded of its verdict. */
  reminders = 0;
  /** Whether the worker has been told of the jobs that it left running. */
  warned = false;
  /** Whether what it now says only answers that warning, and so must not replace its report. */
  answeringWarning = false;
  /** @type {NodeJS.Timeout | undefined} */
  jobTimer;
  /** @type {NodeJS.Timeout | undefined} */
  slowTimer;
  /** @type {Map<string, {request: Request, settle: (answer: boolean | string) => void}>} */
  requests = new Map();
  /** @type {Set<() => void>} */
  watchers = new Set();
  /** @type {NodeJS.Timeout | undefined} */
  progressTimer;
  /** @type {Report} */
  report = {
    version: 1,
    events: 0,
    activeAt: Date.now(),
    phase: "",
    tool: "",
    step: "",
    retrying: "",
    heldUp: false,
    steers: 0,
    approvals: 0,
    tokens: { input: 0, output: 0, cached: 0, estimated: 0 },
    messages: [],
    toolErrors: [],
    toolErrorCount: 0,
    written: [],
    request: null,
    verdict: null,
    end: null,
  };

  /** @param {Bridge} bridge @param {{id: string, chat: Chat, limits: Limits, text: string}} args */
  constructor(bridge, { id, chat, limits, text }) {
    this.bridge = bridge;
    this.id = id;
    this.chat = chat;
    this.limits = limits;
    // Kept here, so that the limit holds even while no runner is alive.
    this.deadlineTimer = later(limits.deadline - Date.now(), () => this.stop({ kind: "timed_out" }));
    this.acquired = acquire(bridge, chat);
    this.delivered = this.deliver(text).catch((error) => this.finish({ kind: "error", message: messageOf(error) }));
  }

  /** @param {string} text */
  async deliver(text) {
    const agent = await open(this.bridge, this.chat, await this.acquired);
    const { provider, model } = this.chat.selection;
    const { context } = await service(this.bridge, "llm").resolveModelInfo(provider, model);
    if (this.stopReason) return;
    installHooks(this.bridge, agent);
    installTransportHooks(this.bridge, provider);
    this.contextWindow = context?.contextWindow ?? Infinity;
    this.agent = agent;
    this.bridge.active.set(this.chat.id, this);
    if (this.limits.subjects.length > 0) offerVerdict(this.bridge, agent);
    this.restorePrompt = installPrompt(this);
    await this.prompt(this.id, "queue", text);
    // DSH ignores a request id that it has logged before.
    if (agent.status === "idle" && !this.turnEnd) this.finish({ kind: "interrupted" });
  }

  /** @param {string} requestId @param {"queue" | "steer"} mode @param {string} text */
  async prompt(requestId, mode, text) {
    const request = { sessionId: this.chat.id, requestId, mode, content: [{ type: "text", text }] };
    this.prompting += 1;
    try {
      await service(this.bridge, "sessionController").prompt(request, new AbortController().signal);
    } finally {
      this.prompting -= 1;
      later(0, () => this.settle());
    }
  }

  /** Deliver the run's nth steer, once. @param {number} index @param {string} text */
  async steer(index, text) {
    await this.delivered;
    if (this.report.end || this.stopReason || index !== this.report.steers) return;
    this.report.steers += 1;
    this.answeringWarning = false;
    await this.prompt(`${this.id}-steer-${index}`, "steer", text);
    this.publish();
  }

  /** What is still going on in the session. @returns {Promise<{kind: string, items?: {label: string}[]}[]>} */
  async activity() {
    const sessionId = this.chat.id;
    const found = await this.bridge.ctx.waterfall("workspace/session-activity", { sessionId }, async () => []);
    return this.prompting > 0 || this.agent.status !== "idle" ? [{ kind: "turn" }, ...found] : found;
  }

  /** End the run if nothing of it is left: the end of a turn does not say that. */
  async settle() {
    if (this.report.end || this.stopReason || !this.turnEnd || this.agent.status !== "idle") return;
    if (this.turnEnd.kind !== "completed") return this.stop(this.turnEnd);
    const seen = this.report.events;
    if (this.background) await sleep(QUIET_MS);
    const activity = await this.activity();
    if (activity.some(({ kind }) => kind !== "job")) return;
    if (seen !== this.report.events) later(0, () => this.settle());
    else if (activity.length === 0) this.finish(this.turnEnd);
    else this.jobTimer ??= later(this.warned ? 0 : JOB_GRACE_MS, () => this.endJobs(activity[0].items ?? []));
  }

  /**
   * A server would run for ever. The worker may only be waiting for a build, so it is told first.
   * @param {{label: string}[]} jobs
   */
  async endJobs(jobs) {
    if (this.report.end || this.stopReason) return;
    const labels = jobs.map(({ label }) => label).join("; ");
    if (this.warned) {
      this.noteProblem("job", `it was left running, and so was stopped: ${labels}`);
      return this.stop({ kind: "completed" });
    }
    this.warned = this.answeringWarning = true;
    const canWait = this.limits.tools.includes("job_output");
    const advice = canWait
      ? "If you need its result, wait with job_output and report again. Otherwise it is stopped."
      : "It will now be stopped.";
    await this.prompt(`${this.id}-jobs`, "queue", `A background job is still running: ${labels}\n${advice}`);
  }

  /** Add a line to the run's log, which outlives DSH. @param {string} text */
  log(text) {
    this.report.step = text.slice(0, LOG_LINE_CHARS).replace(/\s+/g, " ");
    contained(() => fs.appendFileSync(`${runFile(this.bridge, this.id)}.log`, `${this.report.step}\n`));
  }

  /** @param {string} tool @param {string} problem */
  noteProblem(tool, problem) {
    const { report, limits } = this;
    report.toolErrorCount += 1;
    if (report.toolErrors.length < limits.toolErrors) report.toolErrors.push(`${tool}: ${problem.slice(0, 400)}`);
    this.log(`failed: ${problem}`);
  }

  /** Say whether its provider is holding it up, so that other providers' tasks can go ahead. @param {boolean} heldUp */
  setHeldUp(heldUp) {
    clearTimeout(this.slowTimer);
    if (this.report.heldUp === heldUp) return;
    this.report.heldUp = heldUp;
    this.publish();
  }

  /** Stop the turn with its queue, jobs, subagents and goal. @param {Ending} reason */
  async stop(reason) {
    this.stopReason ??= reason;
    // The chat's next run would collide with a session that is still loading.
    await Promise.allSettled([this.acquired]);
    while (this.agent && !this.report.end) {
      this.agent.cancel({ kind: "user" });
      if (this.background) this.bridge.ctx.get("goals")?.disarm(this.agent);
      await stopSessionActivity(this.bridge, this.chat.id);
      await this.agent.whenIdle();
      await sleep(this.background ? QUIET_MS : 0);
      if ((await this.activity()).length === 0) break;
    }
    this.finish(this.stopReason);
  }

  /** @param {Ending} ending */
  finish(ending) {
    if (this.report.end) return;
    this.report.end = this.stopReason ?? ending;
    this.requests.clear();
    contained(this.restorePrompt);
    for (const timer of [this.deadlineTimer, this.jobTimer, this.slowTimer]) clearTimeout(timer);
    if (this.bridge.active.get(this.chat.id) === this) this.bridge.active.delete(this.chat.id);
    this.publish();
    release(this.bridge, this.chat.id);
    contained(async () => {
      // On disk the outcome survives both this host and the runner.
      await writeWhole(runFile(this.bridge, this.id), JSON.stringify(this.report));
      this.bridge.runs.delete(this.id);
    });
  }

  /** Tell the watchers now. */
  publish() {
    clearTimeout(this.progressTimer);
    this.progressTimer = undefined;
    this.report.version += 1;
    this.report.request = this.requests.values().next().value?.request ?? null;
    for (const wake of this.watchers) wake();
  }

  /** Note activity, and tell the watchers soon. */
  touch() {
    this.report.activeAt = Date.now();
    this.progressTimer ??= later(PROGRESS_MS, () => this.publish());
  }

  /** The report, once it is newer than `version`. @param {number} version @param {AbortSignal} gone */
  async watch(version, gone) {
    if (this.report.version <= version && !this.report.end) {
      await new Promise((resolve) => {
        const wake = () => {
          clearTimeout(timer);
          this.watchers.delete(wake);
          resolve(undefined);
        };
        const timer = setTimeout(wake, WATCH_MS);
        this.watchers.add(wake);
        gone.addEventListener("abort", wake);
      });
    }
    const { end, messages } = this.report;
    return end
      ? this.report
      : { ...this.report, messages: messages.slice(-1).map((m) => m.slice(0, PARTIAL_REPLY_CHARS)) };
  }
}

/** Empty from just before a run's prompt is sent, then its outcome. @param {Bridge} bridge @param {string} id */
const runFile = (bridge, id) => path.join(bridge.row.stateDir, "runs", path.basename(id));

/** @param {Bridge} bridge @param {Ending} reason */
const stopAll = (bridge, reason) => Promise.all([...bridge.runs.values()].map((run) => run.stop(reason)));

// ---- Verdicts ----------------------------------------------------------------------------------

const MAX_FINDINGS = 50;
const MAX_FINDING_CHARS = 4000;
const MAX_REMINDERS = 2;
const VERDICT_TOOL = {
  name: "verdict",
  description: "End the review. Each finding of a rejection goes to the worker of the task that it names.",
  parameters: {
    type: "object",
    properties: {
      approve: { type: "boolean", description: "True only if the work may be merged as it is" },
      findings: {
        type: "array",
        items: {
          type: "object",
          properties: {
            task: { type: "string", description: "The name of a task under review" },
            text: { type: "string", description: "What is wrong, where, and what would put it right" },
          },
          required: ["task", "text"],
        },
      },
    },
    required: ["approve"],
  },
  output: { schema: { type: "object" }, render: () => [{ type: "text", text: "Recorded." }] },
};

/**
 * DSH does not hold a call to its tool's schema. What this throws goes to the model, which can try again.
 * @param {Dsh} given @param {string[]} subjects @returns {Verdict}
 */
function checkVerdict(given, subjects) {
  const [approve, findings] = [given?.approve, given?.findings ?? []];
  if (typeof approve !== "boolean") throw new Error("approve must be true or false");
  if (!Array.isArray(findings) || findings.length > MAX_FINDINGS) {
    throw new Error(`findings must be a list of at most ${MAX_FINDINGS} objects, each with task and text`);
  }
  if (!approve && findings.length === 0) throw new Error("a rejection needs at least one finding");
  for (const finding of findings) {
    if (!subjects.includes(finding?.task)) {
      throw new Error(`unknown task ${JSON.stringify(finding?.task)} in a finding; use one of: ${subjects.join(", ")}`);
    }
    if (typeof finding.text !== "string" || !finding.text.trim() || finding.text.length > MAX_FINDING_CHARS) {
      throw new Error(`a finding's text must have 1 to ${MAX_FINDING_CHARS} characters`);
    }
  }
  return { approve, findings: findings.map(({ task, text }) => ({ task, text })) };
}

/** Give an agent the tool, which it loses when its session is released. @param {Bridge} bridge @param {Dsh} agent */
function offerVerdict(bridge, agent) {
  if (bridge.reviewers.has(agent)) return;
  bridge.reviewers.add(agent);
  agent.ctx.tools.register({
    ...VERDICT_TOOL,
    async execute(/** @type {Dsh} */ given, /** @type {Dsh} */ exec) {
      const run = runOf(bridge, agent);
      if (!run) throw new Error("no review is under way");
      run.report.verdict = checkVerdict(given, run.limits.subjects);
      exec.concludeTurn();
      return {};
    },
  });
  agent.ctx.on("agent/turn-stopping", () =>
    contained(() => {
      const run = runOf(bridge, agent);
      if (!run || run.report.verdict || run.stopReason || run.reminders >= MAX_REMINDERS) return;
      run.reminders += 1;
      const content = [{ type: "text", text: "Your review has no effect until you call the verdict tool." }];
      agent.steer({ id: randomUUID(), role: "user", content, source: { kind: "user" } });
    }),
  );
}

// ---- Listeners ---------------------------------------------------------------------------------
// DSH tells of all that happens in a session. What a caller should know goes into the run's
// report.

/** A tool call in a line: its name, and the argument that says most. @param {Dsh} call */
function describeCall({ name: tool, arguments: text }) {
  try {
    const given = JSON.parse(text);
    return `${tool} ${given.command ?? given.file_path ?? given.pattern ?? text}`;
  } catch {
    return `${tool} ${text}`;
  }
}

/** @type {Record<string, (run: Run, data: Dsh, ownTurn: boolean) => void>} */
const EVENTS = {
  "step/start"(run) {
    for (const timer of [run.jobTimer, run.slowTimer]) clearTimeout(timer);
    run.jobTimer = undefined;
    run.slowTimer = later(run.limits.slowMs, () => run.setHeldUp(true));
  },
  "assistant/message"(run, { message }, ownTurn) {
    const { report } = run;
    report.retrying = "";
    run.setHeldUp(false);
    const text = textOf(message.content);
    if (!ownTurn || !text.trim()) return;
    run.log(`says: ${text}`);
    if (!run.answeringWarning) report.messages = [...report.messages, text].slice(-KEPT_MESSAGES);
  },
  "tool/call"(run, call) {
    run.calls.set(call.callId, { ...call, began: Date.now() });
    run.report.tool = call.name;
    run.answeringWarning = false;
    run.log(describeCall(call));
    if (call.name === "create_goal") run.background = true;
  },
  "tool/result"(run, { message }) {
    const call = run.calls.get(message.toolCallId);
    run.calls.delete(message.toolCallId);
    const text = textOf(message.content);
    if (call && !(run.jobs > 0 && Date.now() - call.began >= WAIT_MS)) run.loops.note(call, text);
    // A command that the sandbox refused is no error to DSH; it only gets this notice.
    const problem = message.isError ? text : text.slice(-1000).match(/^\[sandbox: [^\n]*denied[^\n]*/m)?.[0];
    if (problem) run.noteProblem(String(call?.name), problem);
  },
  "llm/retry"(run, { retry, maxRetries, failure }) {
    const cause = `${failure.status ?? failure.code}: ${failure.message.slice(0, 200)}`;
    run.report.retrying = `${retry}${maxRetries ? `/${maxRetries}` : ""} after ${cause}`;
    run.log(`retry ${run.report.retrying}`);
    run.setHeldUp(true);
    run.publish();
  },
  "job/registered"(run) {
    run.jobs += 1;
  },
  "job/settled"(run) {
    run.jobs -= 1;
    later(0, () => run.settle());
  },
  "turn/end"(run, { reason }, ownTurn) {
    run.background ||= run.jobs > 0;
    if (ownTurn) run.turnEnd = { kind: reason.kind, code: reason.reason?.kind, ...reason.error };
  },
};

/** @param {Bridge} bridge @param {Dsh} session @param {Dsh} event */
function onEvent(bridge, session, { type, data }) {
  const run = runOf(bridge, session);
  if (!run) return;
  const ownTurn = session.id === run.chat.id;
  run.background ||= !ownTurn;
  run.report.events += 1;
  run.report.phase = type;
  run.touch();
  EVENTS[type]?.(run, data, ownTurn);
}

/**
 * Put a request to the bridge's caller and, in a user's DSH, to its UI. The first answer wins.
 * @param {Run} run @param {Omit<Request, "id">} shown @param {Dsh} req @param {() => Promise<Dsh>} next
 * @param {(answer: boolean | string) => Dsh} outcomeOf
 */
async function relay(run, shown, req, next, outcomeOf) {
  const id = `r-${randomUUID().slice(0, 8)}`;
  const withdraw = new AbortController();
  try {
    return await new Promise((resolve, reject) => {
      req.signal?.throwIfAborted();
      req.signal?.addEventListener("abort", () => reject(new Error("the request was withdrawn")), { once: true });
      run.requests.set(id, { request: { id, ...shown }, settle: (answer) => resolve(outcomeOf(answer)) });
      run.publish();
      req.signal = AbortSignal.any([withdraw.signal, ...(req.signal ? [req.signal] : [])]);
      // With no UI, `next` settles at once as unavailable or fails. That is no answer.
      Promise.resolve()
        .then(next)
        .then(
          (outcome) => outcome !== "unavailable" && resolve(outcome),
          () => {},
        );
    });
  } finally {
    withdraw.abort();
    run.requests.delete(id);
    run.report.activeAt = Date.now();
    run.publish();
  }
}

/** @param {Run} run @param {Dsh} req @param {() => Promise<Dsh>} next */
async function onApproval(run, req, next) {
  // Consent is to an exact call, so one that cannot be shown is refused.
  const call = run.calls.get(req.callId);
  if (!call) return "rejected";
  const { command, ...rest } = JSON.parse(call.arguments);
  const text = `${req.toolName}: ${command ?? ""}\n${JSON.stringify(rest)}`;
  const outcome = await relay(run, { kind: "approval", text }, req, next, (yes) =>
    yes === true ? "allowed-once" : "rejected",
  );
  if (outcome === "allowed-once") run.report.approvals += 1;
  return outcome;
}

/** @param {Run} run @param {Dsh} req @param {() => Promise<Dsh>} next */
function onQuestion(run, req, next) {
  /** @type {{id: string, question: string, options?: {label: string}[]}[]} */
  const questions = req.questions;
  const labels = questions.map(({ options }) => (options ?? []).map(({ label }) => label));
  const text = questions.map(({ question }, n) => [question, ...labels[n]].join("\n- ")).join("\n");
  return relay(run, { kind: "question", text }, req, next, (answer) => ({
    answers: questions.map(({ id }, n) =>
      labels[n].includes(String(answer)) ? { id, selected: [answer] } : { id, selected: [], custom: answer },
    ),
  }));
}

/**
 * DSH's retry policy, extended to a cut stream, a malformed reply and a long Retry-After, at which it gives up.
 * @param {Run} run @param {Dsh} policy @param {Dsh} failure
 */
function extendRetryPolicy({ limits }, policy, { providerRetryAfterMs: asked }) {
  const canWait = asked > policy.maxDelayMs && Date.now() + asked < limits.deadline;
  return {
    ...policy,
    retryableCodes: [...(policy.retryableCodes ?? []), "STREAM_CLOSED", MALFORMED_RESPONSE],
    maxDelayMs: canWait ? MAX_RETRY_AFTER_MS : policy.maxDelayMs,
  };
}

/** Hear an event. @param {Bridge} bridge @param {string} event @param {(...args: Dsh[]) => unknown} listener */
const notice = ({ ctx }, event, listener) =>
  ctx.on(event, (/** @type {Dsh[]} */ ...args) => void contained(() => listener(...args)));

/**
 * Come first in an event's chain, where the web profile's own listeners would otherwise take it.
 * @param {Bridge} bridge @param {string} event @param {(...args: Dsh[]) => unknown} listener
 */
const intercept = ({ ctx }, event, listener) => ctx.on(event, listener, { prepend: true });

/** @param {Bridge} bridge */
function listen(bridge) {
  notice(bridge, "session/event", (session, event) => onEvent(bridge, session, event));
  notice(bridge, "agent/assistant-stream", ({ agent }) => runOf(bridge, agent)?.touch());
  notice(bridge, "agent/status", ({ agent }) => runOf(bridge, agent)?.settle());
  notice(bridge, "fs/observed", (target, observation, exec) =>
    recordObservation(bridge, exec?.agent?.id, target, observation),
  );
  intercept(bridge, "tools/post-execute", async (exec, result, next) => {
    const run = runOf(bridge, exec.agent);
    return run ? restoreCalledPath(run, exec, result, await next()) : next();
  });
  for (const event of REQUEST_END_EVENTS) {
    intercept(bridge, event, (payload, next) => {
      const run = runOf(bridge, payload.agent);
      const failure = getRequestFailure(payload);
      if (run && failure && payload.retryPolicy) {
        payload.retryPolicy = extendRetryPolicy(run, payload.retryPolicy, failure);
      }
      return next();
    });
  }
  const requests = { "approval/request": onApproval, "user-questions/request": onQuestion };
  for (const [event, handle] of Object.entries(requests)) {
    intercept(bridge, event, (req, next) => {
      const run = runOf(bridge, req.agent);
      return run ? handle(run, req, next) : next();
    });
  }
}

// ---- Sandboxes ---------------------------------------------------------------------------------
// dsh_mcp.py says what a task finds at each path. A shell gets that as its sandbox's arguments.
// File tools run inside DSH, so for them `locate` works out the same thing.

/**
 * The mounts that can be made just now. A worker may have removed a path, or put a link in its place so that
 * something else would be mounted.
 * @param {Mount[]} mounts
 */
function usable(mounts) {
  const isPlain = (/** @type {string} */ file) => !file || (entryAt(file) && realPath(file) === file);
  const lost = mounts.filter(({ kind, source, upper }) => kind !== "hide" && !(isPlain(source) && isPlain(upper)));
  // What was hidden in a layer of the workspace has gone with it. Anywhere else the real file now shows.
  const gone = lost.filter(({ at, upper }) => upper && mounts.some((m) => m.kind === "link" && holds(m.source, at)));
  return mounts.filter((mount) =>
    mount.kind === "hide" ? entryAt(mount.at) && !gone.some(({ at }) => holds(at, mount.at)) : !lost.includes(mount),
  );
}

/** @param {Mount} mount @param {boolean} ownsLayers */
function bwrapMount({ kind, at, source, upper, work }, ownsLayers) {
  if (kind === "hide") return entryAt(at)?.isDirectory() ? ["--tmpfs", at] : ["--ro-bind", source || os.devNull, at];
  if (kind !== "layer")
    return [{ read: "--ro-bind", write: "--bind", private: "--bind", link: "--symlink" }[kind], source, at];
  if (ownsLayers) return ["--overlay-src", source, "--overlay", upper, work, at];
  // Two mounts cannot write one layer. So a command that runs beside another only reads it, and not even that where
  // it lies inside the folder that it covers, which the kernel refuses.
  const lower = holds(source, upper) ? [source] : [source, upper];
  return [...lower.flatMap((folder) => ["--overlay-src", folder]), "--tmp-overlay", at];
}

/** @param {Mount} mount */
function seatbeltRules({ kind, at }) {
  const quoted = `"${at.replace(/[\\"]/g, "\\$&")}"`;
  const place = `(subpath ${quoted})`;
  // Hidden files can still be named and measured, so that a folder deeper down can be reached.
  if (kind === "hide") return `(deny file-read-data file-write* ${place}) (deny network-outbound ${place})`;
  if (kind === "read") return `(allow file-read-data ${place}) (deny file-write* ${place})`;
  // Like a real mount, it cannot itself be renamed.
  return `(allow file-read-data file-write* ${place}) (deny file-write-unlink (literal ${quoted}))`;
}

/**
 * Landlock has only grants. So a folder that holds something hidden is granted child by child, and cannot be listed.
 * @param {string} folder @param {string[]} hidden @returns {string[]}
 */
function allBut(folder, hidden) {
  const inside = hidden.filter((file) => holds(folder, file));
  if (inside.length === 0) return [folder];
  if (inside.includes(folder)) return [];
  try {
    const children = fs.readdirSync(folder, { withFileTypes: true }).filter((child) => !child.isSymbolicLink());
    return children.flatMap((child) => allBut(path.join(folder, child.name), inside));
  } catch {
    return [];
  }
}

/**
 * Landlock's launcher fails on a path that has gone since it was listed. So it is given one that this process holds.
 * @param {string} file @param {number[]} held
 */
function openByDescriptor(file, held) {
  try {
    held.push(fs.openSync(file, O_PATH));
    return [`/proc/${process.pid}/fd/${held.at(-1)}`];
  } catch {
    return [];
  }
}

/** For each of DSH's sandboxes, its own arguments with a command's rules added. */
const TIGHTEN = {
  /** @param {string[]} own @param {Command} command */
  bwrap: (own, { box, mounts, cwd, ownsLayers }) => [
    ...own,
    "--cap-drop",
    "ALL",
    "--unshare-ipc",
    "--chdir",
    cwd,
    ...(box.network ? [] : ["--unshare-net"]),
    ...mounts.flatMap((mount) => bwrapMount(mount, ownsLayers)),
    // Or what is written into a hidden folder of the workspace would seem to be kept.
    ...mounts.flatMap(({ kind, at }) => (kind === "hide" && holds(cwd, at) ? ["--remount-ro", at] : [])),
  ],
  /** @param {string[]} own @param {Command} command */
  seatbelt: ([program, flag, profile], { box, mounts }) => [
    program,
    flag,
    [profile, ...mounts.map(seatbeltRules), ...(box.network ? [] : ["(deny network*)"])].join(" "),
  ],
  /** @param {string[]} own @param {Command} command */
  landlock([program, , , ...grants], { mounts, cwd, held }) {
    const paths = (/** @type {string} */ kind) => mounts.filter((mount) => mount.kind === kind).map(({ at }) => at);
    // A reader has to be able to list its own folder, so nothing can be hidden in that.
    const shown = paths("read").flatMap((at) => (holds(at, cwd) ? [at] : allBut(at, paths("hide"))));
    const readable = [...allBut("/", paths("hide")), ...shown].flatMap((file) => openByDescriptor(file, held));
    return [
      program,
      ...readable.flatMap((at) => ["--ro", at]),
      ...grants,
      ...paths("write").flatMap((at) => ["--rw", at]),
    ];
  },
};

/** Which sandbox these arguments are for. @param {string[]} own */
function sandboxKind(own) {
  if (path.basename(own[0]) === "bwrap") return "bwrap";
  if (path.basename(own[0]) === "sandbox-exec" && own[1] === "-p") return "seatbelt";
  return own[1] === "--ro" && own[2] === "/" ? "landlock" : "other";
}

/** The path by which a task's shell knows a file. @param {Sandbox} box @param {string} file */
function seenAs({ mounts }, file) {
  for (const { kind, at, source, upper } of mounts.toReversed()) {
    const [real, shown] = kind === "link" ? [at, source] : [upper || (kind === "private" ? source : ""), at];
    if (real && holds(real, file)) return path.join(shown, path.relative(real, file));
  }
  return file;
}

/**
 * Where the file really is that a task's shell would find at this path, or undefined if it is hidden.
 * @param {Sandbox} box @param {string} file @returns {string | undefined}
 */
function locate(box, file, links = 0) {
  const seen = seenAs(box, file);
  const [mount, outer] = box.mounts.filter(({ at }) => holds(at, seen)).reverse();
  // File tools run inside DSH, whose own /proc has its keys.
  if (mount?.kind === "hide" || holds("/proc", seen) || links > MAX_LINKS) return undefined;
  let found = seen;
  if (mount) {
    const rest = path.relative(mount.at, seen);
    const own = path.join(mount.upper || mount.source, rest);
    const users = mount.kind === "private" ? seen : path.join(mount.source, rest);
    // The task's own file covers the user's, but its folder does not.
    const ownsNewFiles = outer?.kind === "write" || (mount.upper || mount.source) === box.scratch;
    const isOwn = entryAt(users) ? entryAt(own)?.isDirectory() === false : entryAt(own) || ownsNewFiles;
    found = isOwn ? own : users;
  }
  const real = realPath(found);
  return real === found ? found : locate(box, real, links + 1);
}

// ---- Hooks -------------------------------------------------------------------------------------
// DSH has no setting or event for any of this, so the plugin wraps some of its methods. Each wrapper
// leaves other chats' calls as they are.

/** What the program that starts a sandbox needs of DSH's own variables. */
const LAUNCHER_VARIABLE = new RegExp(
  "^(PATH|HOME|TEMP|TMP|PKG_.*|ELECTRON_RUN_AS_NODE" +
    "|PATHEXT|COMSPEC|WINDIR|SYSTEM(ROOT|DRIVE)|USERPROFILE|(LOCAL)?APPDATA|PROGRAM(FILES|DATA))$",
  "i",
);

/** A path where nothing is, for what DSH must not find. @param {Bridge} bridge */
const nowhere = (bridge) => path.join(bridge.row.stateDir, "nowhere");

/** The session on whose behalf DSH is acting just now. @param {Bridge} bridge */
const initiator = (bridge) => bridge.ctx.get("agents")?.currentInitiator();

/**
 * The mounts for one command. A reader that the user has approved may write its folder.
 * @param {Sandbox} box @param {Dsh} policy
 */
function mountsFor(box, { mode, workspaceRoot: source }) {
  if (!box.readOnly || mode === "read-only") return usable(box.mounts);
  const at = seenAs(box, source);
  const isInside = (/** @type {Mount} */ mount) => Boolean(within(at, mount.at));
  const granted = { kind: /** @type {const} */ ("write"), at, source, upper: "", work: "" };
  return usable([...box.mounts.filter((mount) => !isInside(mount)), granted, ...box.mounts.filter(isInside)]);
}

/**
 * Give a command its task's variables and folder.
 * @param {Bridge} bridge @param {Function} execute @param {Dsh} spec
 */
async function executeHook(bridge, execute, spec) {
  const policy = spec.sandboxPolicy;
  /** @type {Sandbox | undefined} */
  const box = policy?.[bridge.mark]?.box ?? runOf(bridge, { id: policy?.sessionId })?.limits.sandbox;
  if (!box) return execute(spec);
  const [cwd, ownsLayers] = [seenAs(box, path.resolve(spec.workdir)), !box.busy];
  /** @type {Command} */
  const command = Object.assign(policy[bridge.mark] ?? {}, {
    box,
    mounts: mountsFor(box, policy),
    cwd,
    ownsLayers,
    held: [],
  });
  const inherited = Object.keys(process.env).filter((variable) => !LAUNCHER_VARIABLE.test(variable));
  const variables = [...inherited.map((variable) => [variable, null]), ...Object.entries(box.env)];
  const env = Object.fromEntries(variables.map(([variable, value]) => [variable, value ?? undefined]));
  const free = () => {
    if (ownsLayers) box.busy = false;
    for (const descriptor of command.held.splice(0)) fs.close(descriptor, () => {});
  };
  box.busy = true;
  try {
    const running = await execute({
      ...spec,
      command: box.prelude + spec.command,
      workdir: locate(box, cwd) ?? nowhere(bridge),
      env: { ...env, [bridge.mark]: box.codePage },
      sandboxPolicy: { ...policy, [bridge.mark]: command },
    });
    running.done.then(free, free);
    return running;
  } catch (error) {
    free();
    throw error;
  }
}

/**
 * Add a command's rules.
 * @param {Bridge} bridge @param {Function} confine @param {string[]} argv
 * @param {Dsh} policy @param {AbortSignal} signal
 */
async function confineHook(bridge, confine, argv, policy, signal) {
  const confined = await confine(argv, policy, signal);
  /** @type {Command | undefined} */
  const command = policy[bridge.mark];
  if (!command) return confined;
  const own = confined.argv.slice(0, -argv.length - 1);
  const kind = (command.kind = sandboxKind(own));
  if (kind === "other" || !command.box.tighten) return confined;
  return { ...confined, argv: [...TIGHTEN[kind](own, command), "--", ...argv] };
}

/** @param {Dsh} toolArguments */
const isEscalatedCall = (toolArguments) => toolArguments?.sandbox_permissions === "danger-full-access";

/**
 * File tools run outside the sandbox, and all find their file here.
 * @param {Bridge} bridge @param {Function} resolve @param {string} file @param {Dsh} options
 */
async function resolveHook(bridge, resolve, file, options) {
  const run = runOf(bridge, initiator(bridge));
  if (!run || !file.trim()) return resolve(file, options);
  const asked = path.resolve(options?.cwd ?? run.chat.cwd, file);
  // A write that the user has approved must reach the real file, not a scratch file.
  const isEscalated = run.calls.values().some((call) => isEscalatedCall(tryParseJson(call.arguments)));
  const sandbox = isEscalated ? { ...run.limits.sandbox, scratch: "" } : run.limits.sandbox;
  return { ...(await resolve(locate(sandbox, asked) ?? nowhere(bridge), options)), displayPath: asked };
}

/** @param {Sandbox} box @param {string} file A real path. */
const isScratchFile = ({ scratch }, file) => Boolean(scratch) && holds(scratch, file);

/**
 * DSH's policy for a file tool's write, extended to a scratch file.
 * @param {Run} run @param {string} file @param {Dsh} policy
 */
function getWritePolicy({ limits: { sandbox } }, file, policy) {
  if (!isScratchFile(sandbox, file)) return policy;
  return { ...policy, mode: "workspace-write", workspaceRoot: sandbox.scratch };
}

/** The text of a regular file with its BOM, or empty. @param {string} file */
const readRawText = async (file) => (entryAt(file)?.isFile() ? fs.promises.readFile(file, "utf8").catch(() => "") : "");

/**
 * Keep the BOM of a file that is replaced, since the read tool never showed it to the model.
 * @param {Bridge} bridge @param {Function} writeText @param {Dsh} target @param {string} content @param {Dsh[]} rest
 */
async function writeTextHook(bridge, writeText, target, content, ...rest) {
  const run = runOf(bridge, initiator(bridge));
  if (!run) return writeText(target, content, ...rest);
  const [options, signal, policy] = rest;
  const needsBom = !content.startsWith(BOM) && (await readRawText(target.targetKey)).startsWith(BOM);
  return writeText(
    target,
    needsBom ? BOM + content : content,
    options,
    signal,
    getWritePolicy(run, target.targetKey, policy),
  );
}

/**
 * Apply an edit to text with any line endings, and change nothing outside the matches.
 * @param {string} text @param {{oldString: string, newString: string}} edit
 */
function applyExactEdit(text, { oldString, newString }) {
  const pattern = new RegExp(oldString.split(/\r?\n/).map(RegExp.escape).join("\\r?\\n"), "g");
  return text.replace(pattern, (_match, /** @type {number} */ offset) => {
    const nextNewline = text.indexOf("\n", offset);
    const newline = nextNewline >= 0 ? nextNewline : text.lastIndexOf("\n");
    return newString.replace(/\r?\n/g, text[newline - 1] === "\r" ? "\r\n" : "\n");
  });
}

/**
 * DSH's edit drops a BOM, and gives every line the same ending. Let it validate and write, then correct the file.
 * @param {Bridge} bridge @param {Function} editText @param {Dsh} target @param {Dsh} edit @param {Dsh[]} rest
 */
async function editTextHook(bridge, editText, target, edit, ...rest) {
  const run = runOf(bridge, initiator(bridge));
  if (!run) return editText(target, edit, ...rest);
  const [expected, signal, policy] = rest;
  const original = await readRawText(target.targetKey);
  const writePolicy = getWritePolicy(run, target.targetKey, policy);
  const outcome = await editText(target, edit, expected, signal, writePolicy);
  const exact = applyExactEdit(original, edit);
  const isSameEdit = [outcome.after, BOM + outcome.after].includes(exact.replaceAll("\r\n", "\n"));
  if (!isSameEdit || exact === (await readRawText(target.targetKey))) return outcome;
  const write = (/** @type {object} */ options) =>
    service(bridge, "fs").writeText(target, exact, options, signal, writePolicy);
  const { version } = await replaceFileVersion(write, outcome.version);
  return { ...outcome, version };
}

/**
 * Offer a run's agents only the tools that they can use. DSH's own `restrict` cannot hide every tool.
 * @param {Bridge} bridge @param {Function} assemble @param {Dsh} context
 */
async function assembleHook(bridge, assemble, context) {
  const assembly = await assemble(context);
  const run = runOf(bridge, context?.agent);
  if (!run) return assembly;
  const usableTools = await (run.usableTools ??= listUsableTools(run, context.agent));
  /** @type {Dsh[]} */
  const tools = assembly.tools.filter((/** @type {Dsh} */ tool) => usableTools.includes(tool.name));
  return { ...assembly, tools: tools.map((tool) => shortenToolSchema(run, tool)) };
}

/**
 * Drop DSH's runtime context, which names a worktree as a second root and describes tools that a worker lacks.
 * @param {Bridge} bridge @param {Function} refreshContext @param {Dsh} assembly @param {Dsh} context
 */
function refreshContextHook(bridge, refreshContext, assembly, context) {
  const refreshed = refreshContext(assembly, context);
  const run = bridge.active.get(context?.agent?.id); // A subagent keeps all of its context.
  if (!run) return refreshed;
  const isNeeded = (/** @type {Dsh} */ entry) =>
    entry.name.startsWith("subagent:") && run.limits.tools.includes("subagent");
  return { ...refreshed, contexts: refreshed.contexts.filter(isNeeded) };
}

/**
 * Run ripgrep on the task's files, and drop what it finds in any other.
 * @param {Sandbox} box @param {Function} spawn @param {Dsh} spec
 */
function search(box, spawn, spec) {
  const hasPath = spec.argv.at(-2) === "--";
  const target = locate(box, path.resolve(spec.cwd, hasPath ? spec.argv.at(-1) : "."));
  if (!target) throw new Error("the folder is hidden");
  const handle = spawn(hasPath ? { ...spec, argv: [...spec.argv.slice(0, -1), target] } : spec);
  const covered = box.mounts.filter(({ at }) => within(target, at)).map(({ at }) => at);
  const isShown = (/** @type {string} */ line) => {
    try {
      const file = path.resolve(spec.cwd, spec.argv.includes("--json") ? JSON.parse(line).data.path.text : line);
      return !covered.some((at) => file.startsWith(at)) || locate(box, file) === file;
    } catch {
      return false;
    }
  };
  const readFrom = (/** @type {number} */ offset) => {
    const read = handle.collected.stdout.readFrom(offset);
    return { ...read, text: read.text.split("\n").filter(isShown).join("\n") };
  };
  return covered.length === 0
    ? handle
    : { done: handle.done, collected: { ...handle.collected, stdout: { readFrom } } };
}

/**
 * On Windows one command's output mixes two encodings: Node and git write UTF-8, and Python the code page.
 * @param {Dsh} output One of a process's streams, as DSH collects it. @param {string} codePage
 */
function readBothEncodings(output, codePage) {
  const readFrom = output.readFrom.bind(output);
  const decode = (/** @type {Buffer} */ line) => new TextDecoder(isUtf8(line) ? "utf-8" : codePage).decode(line);
  output.readFrom = (/** @type {number} */ offset) => {
    const read = readFrom(offset);
    if (!read.text.includes("\ufffd")) return read;
    const { bytes, totalBytes } = output.snapshot();
    const lines = bytes.toString("latin1", Math.max(0, offset - totalBytes + bytes.length)).split("\n");
    return { ...read, text: lines.map((/** @type {string} */ line) => decode(Buffer.from(line, "latin1"))).join("\n") };
  };
}

/**
 * Decode what a task's commands print, and hold the two programs that DSH runs outside the sandbox.
 * @param {Bridge} bridge @param {Function} spawn @param {Dsh} spec
 */
function spawnHook(bridge, spawn, spec) {
  const codePage = spec.env?.[bridge.mark];
  if (codePage) {
    const handle = spawn(spec);
    for (const stream of ["stdout", "stderr"]) readBothEncodings(handle.collected[stream], codePage);
    return handle;
  }
  const run = runOf(bridge, initiator(bridge));
  if (run && spec.argv[1] === "--no-config") return search(run.limits.sandbox, spawn, spec);
  // To show a turn's changes the web profile runs git, which would run the filters and monitors that a worker has
  // configured. So it is told that there is no repository, and DSH shows the file tools' edits only.
  const blind = /(^|[\\/])git(\.exe)?$/i.test(spec.argv[0]) && isOurs(bridge, initiator(bridge)?.id);
  return spawn(blind ? { ...spec, env: { ...spec.env, GIT_DIR: nowhere(bridge) } } : spec);
}

/** @typedef {[string, string, (bridge: Bridge, original: Function, ...args: Dsh[]) => unknown]} Hook */

/** @type {Hook} */
const SPAWN_HOOK = ["subprocess", "spawn", spawnHook];
/** @type {Hook[]} */
const HOOKS = [
  ["shell", "execute", executeHook],
  ["sandbox", "confine", confineHook],
  ["fs", "resolve", resolveHook],
  ["fs", "writeText", writeTextHook],
  ["fs", "editText", editTextHook],
  ["systemPrompt", "assemble", assembleHook],
  ["systemPrompt", "refreshContext", refreshContextHook],
  SPAWN_HOOK,
];

/** @param {string} change */
const unconfinable = (change) =>
  new Error(
    `${change}, so the bridge cannot confine workers in this DSH. Update dsh-mcp, or run its setup --install-dsh`,
  );

/**
 * Wrap a method, unless it is wrapped already.
 * @param {Bridge} bridge @param {Dsh} owner @param {string} method @param {Hook[2]} hook
 */
function wrapMethod(bridge, owner, method, hook) {
  const wrapped = bridge.hooked.get(owner) ?? new Set();
  if (wrapped.has(method)) return;
  bridge.hooked.set(owner, wrapped.add(method));
  const original = owner[method];
  owner[method] = function (/** @type {Dsh[]} */ ...args) {
    return hook(bridge, original.bind(this), ...args);
  };
}

/** Wrap a method of one of DSH's services. @param {Bridge} bridge @param {Hook} hook */
function installHook(bridge, [key, method, hook]) {
  const owner = Object.getPrototypeOf(service(bridge, key));
  if (typeof owner[method] !== "function") throw unconfinable(`its "${key}" service has no ${method} method`);
  wrapMethod(bridge, owner, method, hook);
}

/** Throw unless all that an agent does will reach the hooks as its own. @param {Bridge} bridge @param {Dsh} [agent] */
function installHooks(bridge, agent) {
  for (const hook of HOOKS) installHook(bridge, hook);
  if (agent && service(bridge, "sandboxPolicy").resolve({ session: agent.session }).sessionId !== agent.id) {
    throw unconfinable("its sandbox policy does not name the session");
  }
}

// ---- Transport ----------------------------------------------------------------------------------
// A busy local server may take many minutes to start a reply. DSH's adapters, their SDKs and Node
// each abort such a request. So until a reply has started, the only timeout is the run's deadline.

/** Where Node's `fetch` finds its dispatcher, which DSH replaces to use a proxy. */
const DISPATCHER_KEY = Symbol.for(`undici.globalDispatcher.${parseInt(process.versions.undici ?? "") >= 8 ? 2 : 1}`);
const DISPATCHER_WITHOUT_TIMEOUTS = {
  dispatch: (/** @type {object} */ options, /** @type {Dsh} */ handler) =>
    /** @type {Dsh} */ (globalThis)[DISPATCHER_KEY].dispatch(
      { ...options, headersTimeout: 0, bodyTimeout: 0 },
      handler,
    ),
};

/** @param {Bridge} bridge @param {Function} fetch @param {Dsh} input @param {Dsh} init */
function fetchHook(bridge, fetch, input, init) {
  if (!runOf(bridge, initiator(bridge))) return fetch(input, init);
  return fetch(input, { dispatcher: DISPATCHER_WITHOUT_TIMEOUTS, ...init });
}

/**
 * Send a request, and abort it if its reply has started and is then idle for `timeoutMs`.
 * @param {Dsh} request @param {number} timeoutMs @param {(request: Dsh) => AsyncIterable<Dsh>} send
 */
async function* streamWithIdleTimeout(request, timeoutMs, send) {
  const timeout = new AbortController();
  const signal = AbortSignal.any([timeout.signal, ...(request.signal ? [request.signal] : [])]);
  let timer;
  try {
    for await (const chunk of send({ ...request, signal })) {
      if (timeout.signal.aborted) break;
      clearTimeout(timer);
      yield chunk;
      timer = setTimeout(() => timeout.abort(), timeoutMs);
    }
  } catch (error) {
    if (!timeout.signal.aborted) throw error;
  } finally {
    clearTimeout(timer);
  }
  if (timeout.signal.aborted) yield createFailureChunk("TIMEOUT", `the reply stalled for ${timeoutMs} ms`);
}

/**
 * For DeepSeek's adapter.
 * @param {Bridge} bridge @param {Function} generate @param {Dsh} request @param {Dsh} connection
 */
function generateHook(bridge, generate, request, connection) {
  if (!runOf(bridge, { id: request.sessionId })) return generate(request, connection);
  return streamWithIdleTimeout(request, connection.streamIdleTimeoutMs, (timed) =>
    generate(timed, { ...connection, streamIdleTimeoutMs: MAX_TIMER_MS }),
  );
}

/**
 * The adapter's `models`, with a reply limit in place of its own clamp.
 * @param {Dsh} models @param {number} replyTokens
 */
function limitReply(models, replyTokens) {
  const streamSimple = (/** @type {Dsh} */ model, /** @type {Dsh} */ context, /** @type {Dsh} */ options) => {
    const maxTokens = Math.min(options.maxTokens ?? model.maxTokens, replyTokens);
    return models.streamSimple({ ...model, contextWindow: 0 }, context, { ...options, maxTokens });
  };
  return { getModel: models.getModel.bind(models), streamSimple };
}

/**
 * For the adapter of all other providers.
 * @param {Bridge} bridge @param {Function} stream @param {Dsh} request @param {Dsh} snapshot
 */
function streamWithSnapshotHook(bridge, stream, request, snapshot) {
  const run = runOf(bridge, { id: request.sessionId });
  if (!run) return stream(request, snapshot);
  const profile = snapshot.profiles.get(request.provider);
  const untimedProfile = { ...profile, streamIdleTimeoutMs: MAX_TIMER_MS, timeoutMs: MAX_TIMER_MS };
  const profiles = new Map(snapshot.profiles).set(request.provider, untimedProfile);
  const send = (/** @type {Dsh} */ outgoing, /** @type {Dsh} */ models) =>
    streamWithIdleTimeout(outgoing, profile.streamIdleTimeoutMs, (timed) =>
      stream(timed, { ...snapshot, profiles, models }),
    );
  if (run.contextWindow > MAX_WINDOW_WITHOUT_DSH_COMPACTION) return send(request, snapshot.models);
  return streamCompacted(run, request, (compacted, replyTokens) =>
    send(compacted, limitReply(snapshot.models, replyTokens)),
  );
}

/**
 * A provider from the user's own adapter plugin keeps that plugin's timeouts.
 * @param {Bridge} bridge @param {string} provider
 */
function installTransportHooks(bridge, provider) {
  wrapMethod(bridge, globalThis, "fetch", fetchHook);
  const owner = Object.getPrototypeOf(service(bridge, "llm").adapters.get(provider).adapter);
  if (owner.streamWithSnapshot) wrapMethod(bridge, owner, "streamWithSnapshot", streamWithSnapshotHook);
  else if (provider === DEEPSEEK_PROVIDER && owner.generate) wrapMethod(bridge, owner, "generate", generateHook);
}

// ---- Guards ------------------------------------------------------------------------------------
// What no sandbox sees: which provider a request goes to, which tools a worker has, and which
// paths its file tools write.

/**
 * Whether a session may reach a provider. The config's list comes in a file, so that it also holds
 * when the user continues one of the bridge's chats in DSH's UI.
 * @param {Bridge} bridge @param {string} sessionId @param {string} provider
 */
function mayReach(bridge, sessionId, provider) {
  if (!isOurs(bridge, sessionId)) return true;
  const file = path.join(bridge.row.stateDir, "providers.json");
  const filed = fs.existsSync(file) ? JSON.parse(fs.readFileSync(file, "utf8")) : null;
  return [bridge.row.allowedProviders, filed].every((list) => !list || list.includes(provider));
}

/**
 * The longest end of a miscopied absolute path that names a file in the workspace, if any does.
 * @param {Run} run @param {string} file
 */
function findIntendedPath({ chat, limits }, file) {
  const parts = file.split(path.sep).slice(1);
  const suffixes = parts.map((_part, index) => parts.slice(index).join("/"));
  return suffixes.find((suffix) => entryAt(locate(limits.sandbox, path.join(chat.cwd, suffix)) ?? "")?.isFile());
}

/** What to tell a worker whose path leads out of its workspace. @param {Run} run @param {string} file */
function suggestPath(run, file) {
  const { sandbox } = run.limits;
  const intended = findIntendedPath(run, file);
  const advice = `Give a path relative to the workspace${intended ? `, such as ${intended}` : ""}`;
  return sandbox.scratch ? `${advice}. New scratch files can go in ${seenAs(sandbox, sandbox.scratch)}` : advice;
}

/**
 * Say why a call cannot do what the model expects of it. The hooks would only find nothing.
 * @param {Run} run @param {Dsh} given
 */
function refuseArguments(run, { file_path, path: folder, content, command, sandbox_permissions }) {
  const { sandbox } = run.limits;
  const file = file_path ?? folder;
  if (typeof file === "string") {
    const located = locate(sandbox, path.resolve(run.chat.cwd, file));
    if (!located) return `access denied: ${file} is hidden from this task. ${suggestPath(run, path.resolve(file))}`;
    const isMissingOutside = content === undefined && !holds(run.chat.cwd, located) && !entryAt(located);
    if (isMissingOutside) return `${file} does not exist. ${suggestPath(run, located)}`;
  }
  const moved = sandbox.mounts.find(({ kind }) => kind === "link");
  if (moved && sandbox_permissions === "danger-full-access" && String(command).includes(moved.source)) {
    return `outside the sandbox ${moved.source} is the user's own folder, not your copy; use relative paths`;
  }
  return undefined;
}

/** @param {Bridge} bridge @param {Dsh} exec */
function refuseTool(bridge, { name: tool, agent, arguments: given }) {
  // This tool calls DeepSeek directly, whatever the session's provider.
  if (tool === "web_search" && !mayReach(bridge, agent?.id, DEEPSEEK_PROVIDER)) {
    return "web_search uses the provider deepseek-official, which is not in allowedProviders";
  }
  const run = runOf(bridge, agent);
  if (!run) return undefined;
  if (runOf(bridge, initiator(bridge)) !== run) return unconfinable("its tools do not know their session").message;
  if (run.limits.isTrial || !run.limits.tools.includes(tool)) return `${tool} is not available in this task`;
  return refuseArguments(run, given ?? {});
}

/** Throw unless a file tool may write `file`, a real path. @param {Run} run @param {string} file @param {Dsh} exec */
function admitWrite(run, file, exec) {
  const { chat, limits, report } = run;
  if (isScratchFile(limits.sandbox, file)) return;
  const relative = within(chat.cwd, file);
  if (relative === undefined) {
    // DSH's own sandbox would let a file tool write anywhere in the temporary folder.
    const approved = isEscalatedCall(exec.arguments);
    const guarded = limits.protect.some((folder) => holds(folder.toLowerCase(), file.toLowerCase()));
    if (guarded || !approved)
      throw new Error(`write denied: ${file} is outside the workspace. ${suggestPath(run, file)}`);
  } else if (!new RegExp(...limits.allow).test(relative)) {
    throw new Error(`write denied: ${relative} is outside the paths that this task may change`);
  } else if (!report.written.includes(relative)) {
    report.written.push(relative);
  }
}

/** @param {Bridge} bridge */
function guard(bridge) {
  // Unlike `agent/request`, this also sees subagent, title and compaction requests.
  intercept(bridge, "llm/stream", (request, next) => {
    const { sessionId, provider } = request;
    if (!mayReach(bridge, sessionId, provider)) throw new Error(`provider ${provider} is not in allowedProviders`);
    const run = runOf(bridge, { id: sessionId });
    return run ? processReply(run, request, next()) : next();
  });
  intercept(bridge, "agent/pre-step", ({ agent }, next) => {
    const run = runOf(bridge, agent);
    const reason = run && !run.stopReason && reasonToStop(run);
    if (reason) contained(() => run.stop(reason));
    // Once a run is being stopped, the notice that a job was killed would start another turn.
    return run?.stopReason ? { kind: "reject" } : next();
  });
  for (const event of WRITE_INTENT_EVENTS) {
    intercept(bridge, event, (target, exec, next) => {
      const run = runOf(bridge, exec?.agent);
      if (run) admitWrite(run, target.targetKey, exec);
      return next();
    });
  }
  const refuse = (/** @type {Dsh} */ exec) => refuseTool(bridge, exec);
  // The user may go on with one of the bridge's chats in DSH's UI before any run has installed the hooks.
  bridge.ctx.inject(["subprocess"], () => installHook(bridge, SPAWN_HOOK));
  bridge.ctx.inject(["tools"], (/** @type {Dsh} */ { tools }) => void tools.guard(refuse));
}

// ---- Operations --------------------------------------------------------------------------------

/** @param {Bridge} bridge @param {Dsh} project */
function projectRow(bridge, project) {
  const { id, title, sessionIds } = project;
  return { id, title, path: getProjectDirectory(bridge, project), chats: sessionIds.length };
}

/** DSH discards bubblewrap's error. It is empty if bubblewrap is not installed. */
function getBubblewrapError() {
  const argv = ["--ro-bind", "/", "/", "--dev", "/dev", "--unshare-pid", "--proc", "/proc", "true"];
  return spawnSync("bwrap", argv, { encoding: "utf8", timeout: REQUEST_TIMEOUT_MS }).stderr?.trim() ?? "";
}

/** @type {Record<string, (bridge: Bridge, args: any, gone: AbortSignal) => unknown>} */
const OPERATIONS = {
  ping: () => true,
  async catalog(bridge, { providers }) {
    service(bridge, "sessionController"); // No session can start without it, so `doctor` fails here.
    await defineProviders(bridge, providers);
    return {
      ...(await buildCatalog(bridge)),
      allowed: bridge.row.allowedProviders ?? null,
      stamp: bridge.row.own?.stamp ?? "",
      dshVersion: bridge.identity.version,
    };
  },
  inspectServer,
  hasKey: async (bridge, { variable }) => (await service(bridge, "credentials").describe(variable)).configured,

  async openChat(bridge, { chat, providers }) {
    await defineProviders(bridge, providers);
    const agent = await open(bridge, chat, await acquire(bridge, chat));
    await service(bridge, "sessions").flush(agent.session);
    release(bridge, chat.id);
  },
  async describeChat(bridge, { id }) {
    const seen = await observe(bridge, id);
    if (!seen) return null;
    const last = (/** @type {string} */ type) =>
      seen.events.findLast((/** @type {Dsh} */ event) => event.type === type)?.data;
    return {
      cwd: seen.header.cwd,
      title: last("session/title")?.title ?? "",
      selection: last("model/selection") ?? last("request/header")?.header.config ?? null,
      readOnly: last("sandbox/mode")?.mode === "read-only",
      reply: textOf(last("assistant/message")?.message.content ?? []),
    };
  },
  async chats(bridge, { project }) {
    const members = project && new Set(service(bridge, "workspaceRegistry").get(project).sessionIds);
    const archived = new Set(service(bridge, "workspaceRegistry").archivedSessionIds);
    const { items } = await service(bridge, "sessionController").list({}, new AbortController().signal);
    return /** @type {Dsh[]} */ (items)
      .filter((item) => item.origin !== "subagent" && (!members || members.has(item.sessionId)))
      .map(({ sessionId: id, cwd, running, projections }) => ({
        id,
        cwd,
        running,
        archived: archived.has(id),
        title: projections?.values.title ?? bridge.titles.get(id) ?? null,
      }));
  },
  async readTitle(bridge, { id }) {
    // This reads the whole log, so the answer is kept for `chats`.
    bridge.titles.set(id, (await service(bridge, "sessionQuery").readTitle(id))?.title ?? "");
    return bridge.titles.get(id);
  },
  isArchived: (bridge, { id }) => service(bridge, "workspaceRegistry").archivedSessionIds.includes(id),
  archive: (bridge, { id, stopActivity }) => service(bridge, "workspaceRegistry").archiveSession(id, { stopActivity }),
  restore: (bridge, { id }) => service(bridge, "workspaceRegistry").unarchiveSession(id),

  projects: (bridge) =>
    service(bridge, "workspaceRegistry")
      .list()
      .map((/** @type {Dsh} */ project) => projectRow(bridge, project)),
  createProject: async (bridge, { folder, title }) =>
    projectRow(bridge, await service(bridge, "workspaceRegistry").create(folder, title ?? undefined)),
  deleteProject: (bridge, { id }) => service(bridge, "workspaceRegistry").delete(id),

  /** Safe to repeat: the run's file is made before its prompt is sent, and only once. */
  async start(bridge, args) {
    await defineProviders(bridge, args.providers);
    if (fs.existsSync(runFile(bridge, args.id))) return;
    fs.writeFileSync(runFile(bridge, args.id), "");
    bridge.runs.set(args.id, new Run(bridge, args));
  },
  watch: (bridge, { id, version }, gone) => bridge.runs.get(id)?.watch(version, gone),
  steer: (bridge, { id, index, text }) => bridge.runs.get(id)?.steer(index, text),
  answer(bridge, { id, request, answer }) {
    const pending = bridge.runs.get(id)?.requests.get(request);
    pending?.settle(answer);
    return Boolean(pending);
  },
  stopRun: (bridge, { id, kind }) => bridge.runs.get(id)?.stop({ kind }),
  async stopCheck(bridge, { id }) {
    bridge.checks.get(id)?.abort.abort();
    await Promise.allSettled([bridge.checks.get(id)?.done]);
  },

  /** Run a command in DSH's sandbox. It dies with its caller's connection. */
  async check(bridge, { id, command, cwd, root, sandbox: box, timeoutMs }, gone) {
    installHooks(bridge);
    const shell = service(bridge, "shell");
    const abort = new AbortController();
    const marked = { box, kind: "" };
    const spec = shell.resolve({
      command,
      workdir: cwd,
      stdoutMaxBytes: MAX_CHECK_OUTPUT_BYTES,
      signal: AbortSignal.any([gone, abort.signal]),
      sandboxPolicy: {
        mode: box.readOnly ? "read-only" : "workspace-write",
        workspaceRoot: root,
        [bridge.mark]: marked,
      },
    });
    // `resolve` would silently cap the time at ten minutes.
    const done = shell.execute({ ...spec, timeoutMs }).then((/** @type {Dsh} */ running) => running.result());
    bridge.checks.set(id, { abort, done });
    try {
      const { exitCode, timedOut, stdout, stderr } = await done;
      for (const { spillPath } of [stdout, stderr]) if (spillPath) fs.rmSync(spillPath, { force: true });
      if (!marked.kind && !timedOut) throw unconfinable("its shell does not pass commands to its sandbox");
      const cut = stdout.truncated || stderr.truncated ? "[earlier output dropped]\n" : "";
      return { exitCode, timedOut, output: cut + stdout.text + stderr.text, kind: marked.kind };
    } catch (error) {
      if (/** @type {Dsh} */ (error).code !== "SANDBOX_UNAVAILABLE") throw error;
      return { unavailable: messageOf(error), bubblewrapError: process.platform === "linux" && getBubblewrapError() };
    } finally {
      if (bridge.checks.get(id)?.done === done) bridge.checks.delete(id);
    }
  },

  /** End the own host. Unless forced, only when it has nothing to do. */
  async shutdown(bridge, { force }) {
    if (!bridge.row.own || (!force && (bridge.runs.size > 0 || bridge.checks.size > 0))) return false;
    // A DSH that cannot stop a job must still exit, which kills it.
    await Promise.race([stopAll(bridge, { kind: "interrupted" }), sleep(SHUTDOWN_TIMEOUT_MS)]);
    later(0, exitHost);
    return true;
  },
};

/** Take DSH's own way out, which saves its sessions. A real signal would skip that on Windows. */
const exitHost = () => process.emit("SIGTERM");

// ---- Server ------------------------------------------------------------------------------------

/**
 * Whether a greeting comes from someone who can write to the state folder.
 *
 * Where the sandbox hides nothing, a worker can read the token and reach this port. So the caller
 * first makes an empty file in the state folder, named by the token's MAC over this very
 * connection. Deleting that file admits the caller, and proves to it who is listening.
 * @param {Row} row @param {http.IncomingMessage} request
 */
async function consumeProof({ stateDir }, { socket, headers }) {
  try {
    const token = fs.readFileSync(path.join(stateDir, "token"), "utf8").trim();
    const connection = `${socket.remoteAddress}:${socket.remotePort}:${socket.localPort}:${headers["x-nonce"]}`;
    const proof = path.join(stateDir, "proofs", createHmac("sha256", token).update(connection).digest("hex"));
    await patiently(() => fs.unlinkSync(proof));
    return true;
  } catch {
    return false;
  }
}

/** @param {http.IncomingMessage} request */
async function readJson(request) {
  if (!(Number(request.headers["content-length"]) <= MAX_BODY_BYTES)) throw new Error("the request is too large");
  return JSON.parse(Buffer.concat(await request.toArray()).toString());
}

/** @param {http.ServerResponse} response @param {number} status @param {object} body */
function send(response, status, body) {
  const data = Buffer.from(JSON.stringify(body));
  response
    .writeHead(status, { "content-length": data.length, ...(status !== 200 && { connection: "close" }) })
    .end(data);
}

/** @param {Bridge} bridge @param {http.IncomingMessage} request @param {http.ServerResponse} response */
async function operate(bridge, request, response) {
  const gone = new AbortController();
  response.on("close", () => gone.abort());
  try {
    const operation = request.url?.slice(1) ?? "";
    if (!Object.hasOwn(OPERATIONS, operation)) throw new Error(`unknown operation ${operation}`);
    send(response, 200, { value: (await OPERATIONS[operation](bridge, await readJson(request), gone.signal)) ?? null });
  } catch (error) {
    send(response, 200, { error: messageOf(error) });
  }
}

/** Ends the own host once no caller and no run has needed it for `idleExitMs`. */
class IdleExit {
  callers = 0;

  /** @param {Bridge} bridge */
  constructor(bridge) {
    this.bridge = bridge;
    this.timer = this.arm(ORPHAN_MS);
  }

  /** @param {number | undefined} ms @returns {NodeJS.Timeout | undefined} */
  arm(ms) {
    if (!this.bridge.row.own || !ms) return undefined;
    return later(ms, () => (this.callers > 0 || this.bridge.runs.size > 0 ? this.timer?.refresh() : exitHost()));
  }

  /** @param {Socket} socket */
  attend(socket) {
    this.callers += 1;
    socket.on("close", () => {
      this.callers -= 1;
      clearTimeout(this.timer);
      this.timer = this.arm(this.bridge.row.own?.idleExitMs);
    });
  }
}

/** @param {Bridge} bridge */
function makeServer(bridge) {
  /** @type {Set<Socket>} Connections that have proved nothing yet, oldest first. */
  const strangers = new Set();
  const admitted = new WeakSet();
  const idleExit = new IdleExit(bridge);
  /** @param {http.IncomingMessage} request @param {http.ServerResponse} response */
  const respond = async (request, response) => {
    const { socket } = request;
    if (admitted.has(socket)) return operate(bridge, request, response);
    const isProven = request.url === "/hello" && (await consumeProof(bridge.row, request));
    if (!isProven || socket.destroyed) return send(response, 401, { plugin: name });
    strangers.delete(socket);
    admitted.add(socket.setTimeout(0));
    idleExit.attend(socket);
    return send(response, 200, { code: CODE, ...bridge.identity });
  };
  const options = { requestTimeout: REQUEST_TIMEOUT_MS, connectionsCheckingInterval: REQUEST_TIMEOUT_MS };
  const server = http.createServer(options, (request, response) => void contained(() => respond(request, response)));
  server.on("connection", (socket) => {
    strangers.add(socket.setTimeout(REQUEST_TIMEOUT_MS).on("close", () => strangers.delete(socket)));
    // The oldest goes, not the newest, so that strangers cannot lock the bridge out.
    const [oldest] = strangers;
    if (strangers.size > MAX_STRANGERS) strangers.delete(oldest.destroy());
  });
  server.on("error", (error) => console.error(`dsh-mcp: ${error.message}`));
  return server;
}

// ---- Entry point -------------------------------------------------------------------------------

/** @type {Map<string, Bridge>} DSH evaluates this module once, however often it reloads the row. */
const bridges = new Map();

/**
 * Sessions, listeners and guards hang on DSH's root context. A reload of the plugin therefore
 * neither aborts a turn nor leaves one unguarded.
 * @param {Dsh} ctx @param {Row} row
 */
function bridgeFor(ctx, row) {
  let bridge = bridges.get(row.stateDir);
  if (!bridge) {
    bridge = {
      ctx: getRootContext(ctx),
      identity: identifyDsh(ctx),
      row,
      runs: new Map(),
      active: new Map(),
      handles: new Map(),
      releases: new Map(),
      observations: new Map(),
      checks: new Map(),
      titles: new Map(),
      reviewers: new WeakSet(),
      hooked: new WeakMap(),
      providers: new Map(),
      providerUpdate: Promise.resolve(),
      mark: Symbol(name),
    };
    guard(bridge);
    listen(bridge);
    bridges.set(row.stateDir, bridge);
  }
  clearTimeout(bridge.unloaded);
  return Object.assign(bridge, { row });
}

/** @param {Dsh} ctx @param {Row} row */
export function apply(ctx, row) {
  const stateDir = String(row?.stateDir ?? "~/.dsh-mcp/state").replace(/^~(?=[\\/])/, () => os.homedir());
  if (!path.isAbsolute(stateDir)) throw new Error("dsh-mcp: stateDir in the plugin's row must be an absolute path");
  const bridge = bridgeFor(ctx, { ...row, stateDir });
  const server = makeServer(bridge);
  let unloaded = false;
  // In the user's DSH nothing is injected, since one missing service would leave the plugin pending with
  // no error. So it waits for the other plugins by itself, and an operation names the service that it lacks.
  const startListening = async () => {
    await bridge.ctx.get("loader")?.await();
    if (unloaded) return;
    await once(server.listen(bridge.row.port ?? DEFAULT_PORT, "127.0.0.1"), "listening");
    const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
    if (bridge.row.own) await writeWhole(bridge.row.own.portFile, String(port));
  };
  // If the managed DSH cannot listen, the unhandled rejection ends it at once, with the cause in its log.
  if (bridge.row.own) startListening();
  else contained(startListening);
  ctx.effect(() => () => {
    unloaded = true;
    server.close();
    server.closeAllConnections();
    bridge.unloaded = later(RELOAD_MS, () => stopAll(bridge, { kind: "interrupted" })).unref();
  });
}
