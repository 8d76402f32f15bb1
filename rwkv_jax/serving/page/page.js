// Text from the model or the user is only ever set as text, never as markup.

const $ = (id) => document.getElementById(id);
const tabs = [...document.querySelectorAll('[role="tab"]')];
const MOST_BITS = 16;
const STATES_SHOWN = 200;

let view = "complete";
let running = null; // The AbortController of the request that Stop ends.
let origin = null; // The state that requests go on from.
let messages = [];
let beforeLastRun = null;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Talking to the server

async function call(path, body, { method = body ? "POST" : "GET", signal } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    throw new Error(key ? "That key is wrong." : "");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const ask = async (...request) => (await call(...request)).json();

async function generate(path, body, signal, onChoice) {
  const began = performance.now();
  const options = { ...sampling(), state: origin?.id, stream: true, stream_options: { include_usage: true } };
  const response = await call(path, { ...body, ...options }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const { error, choices, usage } = JSON.parse(data);
      if (error) throw new Error(error.message);
      choices.forEach(onChoice);
      if (usage) {
        const rate = (usage.completion_tokens / (performance.now() - began)) * 1000;
        $("status").textContent = `${usage.completion_tokens} tokens, ${rate.toFixed(0)} a second`;
      }
    }
  }
  throw new Error("The server went away.");
}

function sampling() {
  const given = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  const read = (name, value) => (name === "stop" ? value.replaceAll("\\n", "\n") : Number(value));
  return Object.fromEntries(given.map(([name, value]) => [name, read(name, value)]));
}

async function attempt(action) {
  $("error").hidden = true;
  try {
    await action();
  } catch (error) {
    const stopped = error.name === "AbortError";
    $("status").textContent = stopped ? "Stopped" : "";
    $("error").textContent = error.message;
    $("error").hidden = stopped || !error.message;
  }
}

function setRunning(controller) {
  running = controller;
  // A disabled button would lose the keyboard's focus.
  if (!running && document.activeElement.matches(".stop")) $(view).querySelector("textarea").focus();
  for (const button of document.querySelectorAll(".stop")) button.disabled = !running;
  for (const button of document.querySelectorAll(".go")) button.ariaDisabled = String(Boolean(running));
  $("prompt").readOnly = Boolean(running);
  $("log").ariaBusy = String(Boolean(running));
  $("undo").disabled = Boolean(running) || beforeLastRun === null;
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
    $("status").textContent = "Working…";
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
  beforeLastRun = box.value;
  await generate("v1/completions", { prompt: box.value }, signal, ({ text }) =>
    following(box, () => box.setRangeText(text, box.value.length, box.value.length, "end")),
  );
});

$("undo").addEventListener("click", () => {
  [$("prompt").value, beforeLastRun] = [beforeLastRun, null];
  $("prompt").focus();
  setRunning(null);
});

onRun($("chat"), async (signal) => {
  const log = $("log");
  const question = { role: "user", content: $("message").value };
  const [asked, answer] = [element("p", { className: "user" }, question.content), element("p", { className: "assistant" })];
  log.append(asked, answer);
  log.scrollTop = log.scrollHeight;
  $("message").value = "";
  let failed = false;
  try {
    await generate("v1/chat/completions", { messages: [...messages, question] }, signal, ({ delta }) =>
      following(log, () => (answer.textContent += delta.content)),
    );
  } catch (error) {
    failed = !answer.textContent;
    throw error;
  } finally {
    if (failed) {
      asked.remove();
      answer.remove();
      $("message").value ||= question.content;
    } else if (answer.isConnected) {
      messages.push(question, { role: "assistant", content: answer.textContent });
    }
  }
});

function clearChat() {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
}

$("clear").addEventListener("click", clearChat);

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
  $("status").textContent = `${score.n_tokens} tokens, ${rates}`;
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

function setOrigin(state) {
  origin = state;
  $("origin").hidden = !state || view === "api";
  $("origin-name").textContent = state?.id ?? "";
  $("origin-text").textContent = state?.ends_with ? `…${state.ends_with.slice(-160)}` : "";
}

function stateRow(state, all) {
  const radio = element("input", { type: "radio", name: "origin", checked: state?.id === origin?.id });
  radio.addEventListener("change", () => setOrigin(state));
  if (!state) return element("li", {}, element("label", {}, radio, "Start from nothing"));

  const path = `v1/states/${encodeURIComponent(state.id)}`;
  const button = (text, action) =>
    element("button", { ariaLabel: `${text} ${state.id}`, onclick: () => attempt(action) }, text);
  const fork = async () => {
    let number = 2;
    while (all.some(({ id }) => id === `${state.id} ${number}`)) number++;
    await showStates((await ask(`${path}/fork`, { id: `${state.id} ${number}` })).id, true);
  };
  const remove = async () => {
    await ask(path, null, { method: "DELETE" });
    await showStates(origin?.id, true);
  };
  const name = element("span", {}, state.id, element("small", {}, `${state.n_tokens} tokens`));
  return element("li", {}, element("label", {}, radio, name), button("Fork", fork), button("Delete", remove));
}

async function showStates(chosen, takeFocus = false) {
  const all = (await ask("v1/states")).data;
  setOrigin(all.find(({ id }) => id === chosen) ?? null);
  const shown = all.filter((state, index) => index >= all.length - STATES_SHOWN || state === origin);
  $("states").replaceChildren(...(all.length ? [null, ...shown] : []).map((state) => stateRow(state, all)));
  if (takeFocus) ($("states").querySelector(":checked") ?? $("state-name")).focus();
}

onSubmit($("save"), async () => {
  if (running) throw new Error("Wait for the text to end, or stop it, and then save.");
  const box = { complete: $("prompt"), surprise: $("pasted") }[view];
  const content = view === "chat" && messages.length ? { messages } : { text: box?.value ?? "" };
  const saved = await ask("v1/states", { id: $("state-name").value, state: origin?.id, ...content });
  // The state now holds this text, which would otherwise be read twice.
  if (box) box.value = "";
  if (view === "chat") clearChat();
  beforeLastRun = null;
  setRunning(running);
  $("state-name").value = "";
  $("status").textContent = `Saved ${saved.n_tokens} tokens as ${saved.id}`;
  await showStates(saved.id);
});

// The API's description

function typeName(schema) {
  if (schema.$ref) return schema.$ref.split("/").pop();
  if (schema.anyOf) return schema.anyOf.filter(({ type }) => type !== "null").map(typeName).join(" | ");
  if (schema.enum) return schema.enum.join(" | ");
  return schema.type === "array" ? `[${typeName(schema.items)}]` : (schema.type ?? "any");
}

async function showApi() {
  const { paths, components } = await ask("openapi.json");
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

// Views, keys and starting

function show(name) {
  view = tabs.some((tab) => tab.id === `tab-${name}`) ? name : "complete";
  for (const tab of tabs) {
    const chosen = tab.id === `tab-${view}`;
    Object.assign(tab, { ariaSelected: String(chosen), tabIndex: chosen ? 0 : -1 });
    $(tab.getAttribute("aria-controls")).hidden = !chosen;
  }
  history.replaceState(null, "", `#${view}`);
  if (!running) $("status").textContent = "";
  setOrigin(origin);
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
  await Promise.all([showStates(origin?.id), showApi()]);
}

onSubmit($("key-form"), () => {
  sessionStorage.setItem("key", $("key").value.trim());
  return connect();
});
onSubmit($("sampling"), () => {});
document.addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
window.addEventListener("hashchange", () => show(location.hash.slice(1)));
show(location.hash.slice(1));
attempt(connect);
