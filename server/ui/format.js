// Elements and units. All that the server sends enters the page as text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 })
  .format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const quantity = (number, unit) => `${number}\u00a0${unit}`;

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; bytes >= 1023.95 && unit < units.length - 1; unit++) bytes /= 1024;
  return quantity(bytes.toFixed(unit ? 1 : 0), units[unit]);
}

function duration(seconds) {
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["min", 60]])
    if (seconds >= 2 * length) return quantity(Math.floor(seconds / length), unit);
  return quantity(Math.round(seconds), "s");
}

function flopRate(flops) {
  const power = flops ? Math.min(Math.max(Math.floor(Math.log10(flops) / 3), 2), 4) : 3;
  return `${compact(flops / 1000 ** power)} ${"MGT"[power - 2]}FLOP/s`;
}

const milliseconds = (ms) =>
  ms >= 1000 ? quantity(compact(ms / 1000), "s") : quantity(compact(ms), "ms");
const scientific = (value) =>
  !Number.isFinite(value) ? "∞" : value ? value.toExponential(1).replace(/\.0|\+/g, "") : "0";

