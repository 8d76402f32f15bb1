// Text from the model or the user is only ever set as text, never as markup.

const $ = (id) => document.getElementById(id);
const tabs = [...document.querySelectorAll('[role="tab"]')];
const MOST_BITS = 16;
const STATES_SHOWN = 200;

const POLL_MS = 3000;

let view = "complete";
let running = null; // The AbortController of the request that Stop ends.
let origin = null; // The state that requests go on from.
let messages = [];
let lastRun = null; // What Continue added, and where.
let lastSave = null; // The id of the state that was saved last, and what it was made of.
let listed = ""; // The states that are shown, as JSON.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Talking to the server

const LOST = "The connection to the server was lost. Check that it is running, and try again.";

// Any failure of the network is a TypeError, in the browser's own words.
const connected = (promise) => promise.catch((error) => Promise.reject(error.name === "TypeError" ? new Error(LOST) : error));

async function call(path, body, { method = body ? "POST" : "GET", signal } = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key.replace(/\p{Cc}/gu, "")));
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${bytes}` }) };
  const response = await connected(fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }));
  if (response.status === 401) {
    sessionStorage.removeItem("key");
    $("key-form").hidden = false;
    $("key").focus();
    $("key").select();
    throw new Error(key ? "That key is wrong." : "");
  }
  if (response.ok) return response;
  const found = await response.json().catch(() => null);
  throw new Error(found?.error?.message ?? `The server answered with status ${response.status}.`);
}

const ask = async (...request) => connected((await call(...request)).json());

// It gives why the text ended, in words.
async function generate(path, body, signal, onChoice) {
  const began = performance.now();
  const options = { ...sampling(), state: origin?.id, stream: true, stream_options: { include_usage: true } };
  const response = await call(path, { ...body, ...options }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [isEmpty, why] = [true, ""];
  for (let rest = "", read; !(read = await connected(reader.read())).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return why;
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Error(error.message);
      for (const choice of choices) {
        onChoice(choice);
        isEmpty &&= !(choice.text ?? choice.delta.content);
        const cause = options.stop ? "The model ended, or met the stop text" : "The model ended";
        why = choice.finish_reason === "length" ? "It reached the most tokens" : cause;
        why += isEmpty ? " without a word." : ".";
      }
      if (usage) {
        const rate = (usage.completion_tokens / (performance.now() - began)) * 1000;
        say(`${why} ${usage.completion_tokens} tokens, ${rate.toFixed(0)} a second`);
      }
    }
  }
  throw new Error(LOST);
}

function sampling() {
  const given = {};
  for (const field of $("sampling").elements) {
    if (!field.validity.valid) {
      field.focus();
      const advice = field.name === "seed" ? "Give a whole number, or leave it blank." : field.validationMessage;
      throw new Error(`${field.labels[0].textContent.trim()}: ${advice}`);
    }
    if (field.value) given[field.name] = field.name === "stop" ? field.value.replaceAll("\\n", "\n") : Number(field.value);
  }
  return given;
}

// A status may come with one thing to do next, such as to undo.
function say(text, label = "", action = null) {
  $("status").textContent = text;
  Object.assign($("offer"), { textContent: label, hidden: !action, onclick: once(action) });
}

function warn(text) {
  Object.assign($("error"), { textContent: text, hidden: !text });
}

async function attempt(action) {
  warn("");
  try {
    await action();
  } catch (error) {
    const stopped = error.name === "AbortError";
    say(stopped ? "Stopped" : "");
    warn(stopped ? "" : error.message);
    refresh();
  }
  remember();
}

// The second click of a double click may land on a button that has taken the first one's place.
const once = (action) => (event) => event.detail < 2 && attempt(action);

function setRunning(controller) {
  running = controller;
  // A disabled button would lose the keyboard's focus.
  if (!running && document.activeElement.matches(".stop")) $(view).querySelector("textarea").focus();
  for (const button of document.querySelectorAll(".stop")) button.disabled = !running;
  for (const button of document.querySelectorAll(".go")) button.ariaDisabled = String(Boolean(running));
  $("prompt").readOnly = Boolean(running);
  $("log").ariaBusy = String(Boolean(running));
  $("undo").disabled = Boolean(running) || !lastRun?.text;
}

function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(action);
  });
}

function onRun(form, action) {
  onSubmit(form, async () => {
    if (running) return;
    say("Working…");
    setRunning(new AbortController());
    try {
      await action(running.signal);
    } finally {
      setRunning(null);
    }
  });
  form.querySelector(".stop").addEventListener("click", () => running?.abort());
  form.querySelector("textarea").addEventListener("keydown", (event) => {
    const sends = event.ctrlKey || event.metaKey || (form.id === "chat" && !event.shiftKey);
    if (event.key === "Enter" && sends && !event.isComposing) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
}

function following(box, change) {
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

// Completion and chat

onRun($("complete"), async (signal) => {
  const box = $("prompt");
  const at = box.value.length;
  try {
    await generate("v1/completions", { prompt: box.value }, signal, ({ text }) =>
      following(box, () => box.setRangeText(text, box.value.length, box.value.length, "end")),
    );
  } finally {
    if (box.value.length > at) lastRun = { at, text: box.value.slice(at) };
  }
});

// It takes out only what the model wrote, so that anything typed since then stays.
$("undo").onclick = once(() => {
  const [box, { at, text }] = [$("prompt"), lastRun];
  const start = box.value.startsWith(text, at) ? at : box.value.lastIndexOf(text);
  lastRun = null;
  box.focus();
  setRunning(null);
  if (start < 0) throw new Error("You have edited what the model wrote, so it is left as it is.");
  box.setRangeText("", start, start + text.length, "start");
});

function bubbles({ role, content, reasoning_content: thought, note }) {
  return [
    thought && element("details", {}, element("summary", {}, "Thought"), element("div", {}, thought)),
    element("p", { className: role }, content),
    note && element("small", {}, note),
  ].filter(Boolean);
}

function setChat(all) {
  messages = all;
  $("log").replaceChildren(...messages.flatMap(bubbles));
  $("log").scrollTop = $("log").scrollHeight;
  describeStart();
}

onRun($("chat"), async (signal) => {
  const [log, earlier] = [$("log"), messages];
  const question = { role: "user", content: $("message").value };
  const answer = { role: "assistant", content: "", reasoning_content: "" };
  setChat([...earlier, question, answer]);
  const [own, bubble] = [messages, log.lastChild];
  const [thought] = bubbles({ reasoning_content: " " });
  $("message").value = "";
  const body = { messages: [...earlier, question], think: $("think").checked || undefined };
  try {
    const why = await generate("v1/chat/completions", body, signal, ({ delta }) =>
      following(log, () => {
        bubble.textContent = answer.content += delta.content;
        if (!delta.reasoning_content) return;
        thought.lastChild.textContent = answer.reasoning_content += delta.reasoning_content;
        if (!thought.isConnected) bubble.before(thought);
      }),
    );
    if (!answer.content) bubble.after(element("small", {}, (answer.note = why)));
  } catch (error) {
    if (messages === own && !answer.content) {
      setChat(earlier);
      $("message").value = [question.content, $("message").value].filter(Boolean).join("\n");
    }
    throw error;
  }
});

$("clear").onclick = once(() => {
  const [earlier, from] = [messages, origin];
  running?.abort();
  setChat([]);
  setOrigin(null);
  const undo = () => {
    setChat([...earlier, ...messages]);
    setOrigin(from);
    say("");
  };
  say("A new chat, which starts from nothing.", "Undo new chat", undo);
});

// Surprise

onRun($("surprise"), async (signal) => {
  const [score] = (await ask("v1/score", { input: $("pasted").value, state: origin?.id }, { signal })).data;
  const spans = document.createDocumentFragment();
  let bits = 0;
  for (const { text, logprob } of score.tokens) {
    bits -= logprob / Math.LN2;
    if (!text) continue; // Part of a character: its surprise goes to the token that completes it.
    const span = element("span", { title: `${bits.toFixed(1)} bits` }, text);
    span.style.setProperty("--surprise", Math.min(bits / MOST_BITS, 1) ** 1.5);
    spans.append(span);
    bits = 0;
  }
  $("coloured").replaceChildren(spans);
  $("coloured").hidden = false;
  $("token").textContent = "Point at a token, or use the arrow keys, to see its surprise.";
  const rates = `perplexity ${score.perplexity?.toFixed(1)}, ${score.bits_per_byte?.toFixed(2)} bits a byte`;
  say(`${score.n_tokens} tokens, ${rates}`);
});

function chooseToken(span) {
  if (span?.parentElement !== $("coloured")) return;
  $("coloured").querySelector(".chosen")?.classList.remove("chosen");
  span.classList.add("chosen");
  $("token").textContent = `${JSON.stringify(span.textContent)}: ${span.title}`;
}

$("coloured").addEventListener("pointerover", (event) => chooseToken(event.target));
$("coloured").addEventListener("keydown", ({ key }) => {
  const side = { ArrowLeft: "previousSibling", ArrowRight: "nextSibling" }[key];
  const chosen = $("coloured").querySelector(".chosen");
  if (side) chooseToken(chosen ? chosen[side] : $("coloured").firstChild);
});

// States

const boxOf = (name) => ({ complete: $("prompt"), surprise: $("pasted") })[name];

function describeStart() {
  $("origin").hidden = view === "api";
  $("leave").hidden = !origin;
  $("origin-name").textContent = origin?.id ?? "nothing";
  $("origin-text").textContent = origin?.ends_with ? `…${origin.ends_with.slice(-160)}` : "";
  const what = view === "chat" ? "the chat so far. An unsent message stays in its box" : "the text in the box";
  $("to-save").textContent = `Saves ${origin ? `“${origin.id}”, and after it ` : ""}${what}.`;
  $("save").hidden = $("to-save").hidden = view === "api";
}

function setOrigin(state) {
  origin = state;
  for (const radio of $("states").querySelectorAll("input")) radio.checked = radio.value === (state?.id ?? "");
  describeStart();
}

// What a state was just made of leaves the page, or it would be read twice.
function goOnFrom(state) {
  const [from, made] = [origin, lastSave];
  setOrigin(state);
  if (!state || made?.id !== state.id || made.after !== from?.id || running) return;
  const box = boxOf(made.view);
  if (box ? !box.value.startsWith(made.text) : made.messages.some((each, index) => each !== messages[index])) return;
  if (box) box.value = box.value.slice(made.text.length);
  else setChat(messages.slice(made.messages.length));
  const undo = () => {
    if (box) box.value = made.text + box.value;
    else setChat([...made.messages, ...messages]);
    setOrigin(from);
    say("");
  };
  say(`What was saved is now in “${state.id}”, and has left the page.`, "Bring it back", undo);
}

$("leave").onclick = once(() => setOrigin(null));

function stateRow(state, all) {
  const radio = element("input", { type: "radio", name: "origin", value: state?.id ?? "" });
  radio.addEventListener("change", () => attempt(() => goOnFrom(state)));
  if (!state) return element("li", {}, element("label", {}, radio, "Nothing"));

  // The id is never put in a path, where a browser would take "." and ".." for folders.
  const button = (text, action) => element("button", { ariaLabel: `${text} ${state.id}`, onclick: once(action) }, text);
  const fork = async () => {
    let number = 2;
    while (all.some(({ id }) => id === `${state.id} ${number}`)) number++;
    const made = await ask("v1/states", { id: `${state.id} ${number}`, state: state.id, start_token: false });
    say(`Copied “${state.id}” as “${made.id}”.`);
    await showStates(true);
  };
  const remove = async () => {
    await ask(`v1/states?${new URLSearchParams({ id: state.id, undoable: true })}`, null, { method: "DELETE" });
    const wasOrigin = origin?.id === state.id;
    if (wasOrigin) setOrigin(null);
    say(`Deleted “${state.id}”.`, "Undo delete", async () => {
      const back = await ask("v1/states/undelete", { id: state.id });
      if (wasOrigin) setOrigin(back);
      say(`“${state.id}” is back.`);
      await showStates(true);
    });
    await showStates(true);
  };
  const name = element("span", {}, state.id, element("small", {}, `${state.n_tokens} tokens`));
  return element("li", {}, element("label", {}, radio, name), button("Fork", fork), button("Delete", remove));
}

let listings = 0;

async function showStates(takeFocus = false) {
  const [number, asked] = [++listings, origin];
  const all = (await ask("v1/states")).data;
  if (number !== listings || asked !== origin) return; // It may be out of date.
  const chosen = all.find(({ id }) => id === origin?.id) ?? null;
  if (origin && !chosen) warn(`The state “${origin.id}” is gone from the server, so this now starts from nothing.`);
  const shown = all.filter((state, index) => index >= all.length - STATES_SHOWN || state === chosen);
  if (listed !== (listed = JSON.stringify(shown))) {
    $("states").replaceChildren(...(all.length ? [null, ...shown] : []).map((state) => stateRow(state, all)));
  }
  setOrigin(chosen);
  if (takeFocus) ($("states").querySelector(":checked") ?? $("state-name")).focus();
}

// Other clients change the states too. A server that is away is reported when something is asked of it.
function refresh() {
  if (!document.hidden && $("key-form").hidden) showStates().catch(() => {});
}

onSubmit($("save"), async () => {
  if ($("saver").ariaDisabled === "true") return;
  if (running) throw new Error("Wait for the text to end, or stop it, and then save.");
  if (view === "chat" && !messages.length) throw new Error("There is no chat to save yet. Send the message first.");
  const [id, content] = [$("state-name").value, view === "chat" ? { messages } : { text: boxOf(view).value }];
  const made = { id, view, after: origin?.id, ...content };
  $("saver").ariaDisabled = "true";
  say(`Saving “${id}”…`);
  try {
    const saved = await ask("v1/states", { id, state: made.after, ...content });
    lastSave = made;
    if ($("state-name").value === id) $("state-name").value = "";
    await showStates();
    say(`Saved ${saved.n_tokens} tokens as “${id}”.`, "Go on from it", () => goOnFrom(saved));
  } finally {
    $("saver").ariaDisabled = "false";
  }
});

// The API's description

function typeName(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.filter(({ type }) => type !== "null").map(typeName).join(" | ");
  if (schema.enum) return schema.enum.join(" | ");
  return schema.type === "array" ? `[${typeName(schema.items)}]` : (schema.type ?? "any");
}

async function showApi() {
  const whole = await ask("openapi.json");
  const { paths, components } = whole;
  $("description").href = URL.createObjectURL(new Blob([JSON.stringify(whole)], { type: "application/json" }));
  const describe = (path, method, { description = "", requestBody }) => {
    const body = requestBody && components.schemas[typeName(requestBody.content["application/json"].schema)];
    const fields = Object.entries(body?.properties ?? {}).flatMap(([name, schema]) => {
      const usual = "default" in schema ? `, default ${JSON.stringify(schema.default)}` : "";
      const note = body.required?.includes(name) ? ", required" : usual;
      return [element("dt", {}, name), element("dd", {}, `${typeName(schema)}${note}. ${schema.description ?? ""}`)];
    });
    const title = element("summary", {}, `${method.toUpperCase()} ${path}`);
    return element("details", {}, title, element("p", {}, description), element("dl", {}, ...fields));
  };
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, route]) => describe(path, method, route)),
  );
  $("routes").replaceChildren(...routes);
}

// What outlasts a reload. Each tab has its own, and it goes when the tab is closed.

const fields = [$("prompt"), $("message"), $("pasted"), $("state-name"), ...$("sampling").elements];

function remember() {
  const values = Object.fromEntries(fields.map((field) => [field.id || field.name, field.value]));
  try {
    sessionStorage.setItem("page", JSON.stringify({ values, messages, origin, lastRun, think: $("think").checked }));
  } catch {
    warn("This is too much text for the browser to keep, so a reload would lose it.");
  }
}

function recall() {
  const kept = JSON.parse(sessionStorage.getItem("page"));
  if (!kept) return;
  for (const field of fields) field.value = kept.values[field.id || field.name] ?? field.value;
  ({ origin, lastRun } = kept);
  $("think").checked = kept.think;
  setChat(kept.messages);
  setRunning(null);
}

// Views, keys and starting

function show(name) {
  view = tabs.some((tab) => tab.id === `tab-${name}`) ? name : "complete";
  for (const tab of tabs) {
    const chosen = tab.id === `tab-${view}`;
    Object.assign(tab, { ariaSelected: String(chosen), tabIndex: chosen ? 0 : -1 });
    $(tab.getAttribute("aria-controls")).hidden = !chosen;
  }
  history.replaceState(null, "", `#${view}`);
  if (!running && $("offer").hidden) say("");
  $("token").hidden = view !== "surprise";
  describeStart();
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => show(tab.getAttribute("aria-controls")));
  tab.addEventListener("keydown", ({ key }) => {
    const next = tabs[(index + { ArrowLeft: tabs.length - 1, ArrowRight: 1 }[key]) % tabs.length];
    next?.focus();
    next?.click();
  });
});

async function connect() {
  $("model").textContent = (await ask("v1/models")).data[0].id;
  $("key-form").hidden = true;
  await Promise.all([showStates(), showApi()]);
}

onSubmit($("key-form"), () => {
  sessionStorage.setItem("key", $("key").value.trim());
  return connect();
});
onSubmit($("sampling"), () => {});
document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
window.addEventListener("hashchange", () => show(location.hash.slice(1)));
document.addEventListener("input", remember);
window.addEventListener("pagehide", remember);
window.addEventListener("focus", refresh);
setInterval(refresh, POLL_MS);
recall();
show(location.hash.slice(1));
attempt(connect);
