// Asks for /v1/status every few seconds, and shows it.

const REFRESH_MS = 2500, TIMEOUT_MS = 15000, KEY = "attnd-key";
const STATUS_URL = location.origin + location.pathname.replace(/ui\/?$/, "v1/status");
const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((e) => [e.id, e]));

const rate = (member) => (interval) => interval[member] / Math.max(interval.seconds, 1);
const quantile = (member, which) => (interval) => interval[member] && +interval[member][which];

const plots = [
  new Plot({
    title: "Throughput",
    format: compact,
    series: [{ name: "tokens/s", colour: "first", value: rate("tokens") }],
  }),
  new Plot({
    title: "Latency of attention",
    format: milliseconds,
    logarithmic: true,
    empty: "No attention calls in this time",
    series: [
      { name: "median", colour: "first", value: quantile("latency_ms", "p50") },
      { name: "p99", colour: "second", value: quantile("latency_ms", "p99") },
    ],
  }),
  new Plot({
    title: "Requests",
    format: compact,
    series: [
      { name: "all/s", colour: "first", value: rate("requests") },
      { name: "failed/s", colour: "bad", value: rate("failures") },
    ],
  }),
  new Plot({
    title: "Measured error, relative L2",
    format: scientific,
    logarithmic: true,
    empty: "No call in this time was verified",
    series: [
      { name: "median", colour: "first", value: quantile("rel_l2", "p50") },
      { name: "worst", colour: "second", value: quantile("rel_l2", "max") },
    ],
  }),
];

function meter(share, warnAt = 0.9) {
  const level = html("div", {});
  level.style.width = `${100 * Math.min(share, 1)}%`;
  return html("div", { class: share > warnAt ? "meter full" : "meter" }, level);
}

function gauge(title, figure, note, ...more) {
  const texts = [html("p", { class: "figure" }, figure), html("p", { class: "note" }, note)];
  return html("section", { class: "card" }, html("h2", {}, title), ...texts, ...more);
}

function usage(title, { bytes, limit }) {
  if (!limit) return gauge(title, size(bytes), "with no limit");
  return gauge(title, size(bytes), `of ${size(limit)}`, meter(bytes / limit));
}

function prefixGauge({ matches, hits, hit_tokens }) {
  if (!matches) return gauge("Prefix hits", "–", "none was looked up");
  const note = `${compact(hit_tokens)} tokens reused`;
  const share = hits / matches;
  return gauge("Prefix hits", `${Math.round(100 * share)}%`, note, meter(share, 1));
}

function gauges(status) {
  const own = status.tenants[0];
  const stored =
    status.tenant !== null ? usage("All caches", { bytes: own.bytes, limit: own.cache_limit })
    : status.disk ? usage("Data directory", status.disk)
    : gauge("Data directory", "–", "caches end with the process");
  const minute = status.intervals.slice(-60 / status.interval_s);
  const sum = (member) => minute.reduce((total, each) => total + each[member], 0);
  const flops = flopRate(sum("flops") / sum("seconds"));
  const work = gauge("Compute", flops, `${counted(sum("calls"), "call")} in the last minute`);
  return [work, usage("Cache memory", status.memory), stored, prefixGauge(status.prefixes)];
}

// The second column, the dtype, is left out of a narrow window.
const row = (tag, cells) =>
  html("tr", {}, ...cells.map((cell, i) => html(tag, i === 1 ? { class: "wide" } : {}, cell)));

function tenantRows({ name, bytes, cache_limit, cache_count, caches }) {
  const used = `${counted(cache_count, "cache")}, ${size(bytes)}`;
  const summary = cache_limit ? [`${used} of ${size(cache_limit)}`, meter(bytes / cache_limit)] : [used];
  const heading = html("tr", {},
    html("th", { scope: "rowgroup" }, name),
    html("th", { class: "wide" }),
    html("th", { class: "note", colspan: 3 }, ...summary));
  const rows = caches.map((cache) =>
    row("td", [cache.name, cache.dtype, whole(cache.sequences), size(cache.bytes), duration(cache.idle_s)]));
  const more = `and ${whole(cache_count - caches.length)} smaller ones, which attnctl ls lists`;
  if (cache_count > caches.length) rows.push(html("tr", {}, html("td", { class: "note", colspan: 5 }, more)));
  return html("tbody", {}, heading, ...rows);
}

function show(status) {
  const { version, backend, threads, uptime_s, tenant } = status;
  page.about.textContent = `${version} · ${backend} · ${counted(threads, "thread")} · up ${duration(uptime_s)}`;
  page.viewer.textContent = tenant === null ? "" : `Tenant ${tenant}`;
  page.gauges.replaceChildren(...gauges(status));
  const headings = html("thead", {}, row("th", ["Name", "Dtype", "Sequences", "Size", "Idle"]));
  page.tenants.replaceChildren(html("table", {}, headings, ...status.tenants.map(tenantRows)));
  page.status.hidden = false;
  // The rates of an interval that has only just begun would be noise.
  const settled = status.intervals.filter((each) => each.age_s > 0 || each.seconds >= 1);
  for (const plot of plots) plot.show(settled.length ? settled : status.intervals, status.history_s);
}

function report(problem) {
  page.problem.textContent = problem;
  page.problem.hidden = !problem;
  page.status.classList.toggle("stale", Boolean(problem));
}

function askForKey(problem) {
  sessionStorage.removeItem(KEY);
  for (const part of [page.about, page.viewer, page.gauges, page.tenants]) part.replaceChildren();
  page.status.hidden = page.forget.hidden = true;
  page.login.hidden = false;
  report(problem);
  page.key.focus();
}

// A header is bytes, which fetch takes as one character each.
const utf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));

let timer;

async function refresh() {
  const key = sessionStorage.getItem(KEY);
  const headers = key ? { Authorization: `Bearer ${utf8(key)}` } : {};
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  let reply, body;
  try {
    reply = await fetch(STATUS_URL, { headers, signal, cache: "no-store" });
    body = await reply.json();
  } catch {
    // It is reported below.
  }
  if (key !== sessionStorage.getItem(KEY)) return; // the reply is for a key that was given up
  if (reply?.status === 401) return askForKey(key ? "The server does not accept that key." : "");
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  page.login.hidden = true;
  page.forget.hidden = !key;
  if (!reply?.ok || !body) return report(`${body?.error?.message ?? "The server does not answer"}. Trying again…`);
  report("");
  show(body);
}

page.login.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, page.key.value.trim());
  page.login.reset();
  refresh();
};
page.forget.onclick = () => askForKey("");
document.onvisibilitychange = () => document.hidden || refresh();
page.plots.append(...plots.map((plot) => plot.element));
refresh();
