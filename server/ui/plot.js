// A line plot of the server's intervals. Its caption reads the latest values, or those pointed at.

const HEIGHT = 160, MARGIN = { left: 54, right: 6, top: 8, bottom: 20 };

// A scale has ticks, and maps a value to its share of the height.
function linearScale(values) {
  const most = Math.max(0, ...values) || 1;
  const power = 10 ** Math.floor(Math.log10(most / 4));
  const step = power * [1, 2, 5, 10].find((factor) => 4 * factor * power >= most * 0.999);
  const steps = Math.ceil(most / step);
  const ticks = Array.from({ length: steps + 1 }, (_, i) => i * step);
  return { ticks, share: (value) => value / (steps * step) };
}

// Zero lies on its lower edge, and infinity on its upper one.
function logScale(values) {
  const exponents = values.map(Math.log10).filter(Number.isFinite);
  const low = exponents.length ? Math.floor(Math.min(...exponents)) : -8;
  const decades = Math.max(Math.ceil(Math.max(low, ...exponents)) - low, 1);
  const step = Math.ceil(decades / 4), steps = Math.ceil(decades / step);
  const ticks = Array.from({ length: steps + 1 }, (_, i) => 10 ** (low + i * step));
  const share = (value) => Math.min(Math.max((Math.log10(value) - low) / (steps * step), 0), 1);
  return { ticks, share };
}

// Splits points into the runs between gaps, which are null.
function runsOf(points) {
  const runs = [[]];
  for (const point of points) point ? runs.at(-1).push(point) : runs.push([]);
  return runs.filter((run) => run.length);
}

class Plot {
  // Each of `series` has a name, a colour's class, and a function from an interval to its value.
  constructor({ title, series, format, logarithmic = false, empty }) {
    Object.assign(this, { title, series, format, logarithmic, empty, intervals: [] });
    this.caption = html("div", { class: "caption" });
    this.canvas = svg("svg", { role: "img", "aria-label": title });
    this.element = html("section", { class: "card plot" }, this.caption, this.canvas);
    this.canvas.onpointermove = (event) => this.point(event.clientX);
    this.canvas.onpointerleave = () => this.point();
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  show(intervals, spanSeconds) {
    Object.assign(this, { intervals, spanSeconds });
    this.draw();
  }

  point(clientX) {
    this.pointer = clientX && clientX - this.canvas.getBoundingClientRect().left;
    this.draw();
  }

  x(age) {
    const right = this.canvas.clientWidth - MARGIN.right;
    return right - ((right - MARGIN.left) * age) / this.spanSeconds;
  }

  y(share) {
    return HEIGHT - MARGIN.bottom - (HEIGHT - MARGIN.bottom - MARGIN.top) * share;
  }

  axes(scale) {
    const marks = [];
    for (const tick of scale?.ticks ?? []) {
      const y = Math.round(this.y(scale.share(tick))) + 0.5;
      const label = { x: MARGIN.left - 7, y: y + 4, "text-anchor": "end" };
      marks.push(svg("line", { x1: MARGIN.left, x2: this.x(0), y1: y, y2: y }));
      marks.push(svg("text", label, this.format(tick)));
    }
    for (const [share, anchor] of [[1, "start"], [0.5, "middle"], [0, "end"]]) {
      const age = share * this.spanSeconds;
      const label = { x: this.x(age), y: HEIGHT - 3, "text-anchor": anchor };
      marks.push(svg("text", label, age ? `${duration(age)} ago` : "now"));
    }
    return marks;
  }

  lines({ value, colour }, scale) {
    const points = this.intervals.map((each) =>
      value(each) == null ? null : [this.x(each.age_s), this.y(scale.share(value(each)))]);
    return runsOf(points).flatMap((run) => {
      const d = `M${run.join("L")}`, floor = this.y(0);
      if (run.length === 1) return [svg("path", { class: `${colour} dots`, d: `${d}h0` })];
      const area = { class: `${colour} area`, d: `${d}V${floor}H${run[0][0]}Z` };
      return [...(this.logarithmic ? [] : [svg("path", area)]), svg("path", { class: colour, d })];
    });
  }

  draw() {
    if (!this.intervals.length || !this.canvas.clientWidth) return;
    const values = this.series.flatMap(({ value }) => this.intervals.map(value));
    const known = values.filter((value) => value != null);
    const scale = known.length ? (this.logarithmic ? logScale : linearScale)(known) : null;
    const marks = this.axes(scale);
    const middle = { x: "50%", y: this.y(0.5), "text-anchor": "middle" };
    if (scale) marks.push(...this.series.toReversed().flatMap((each) => this.lines(each, scale)));
    else marks.push(svg("text", middle, this.empty));

    let read = this.intervals.at(-1), when = "";
    if (this.pointer) {
      const distance = (each) => Math.abs(this.x(each.age_s) - this.pointer);
      read = this.intervals.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      when = `, ${duration(read.age_s)} ago`;
      const x = this.x(read.age_s);
      marks.push(svg("line", { class: "cursor", x1: x, x2: x, y1: this.y(0), y2: this.y(1) }));
    }
    this.canvas.replaceChildren(...marks);
    const legend = this.series.map(({ name, colour, value }) => {
      const reading = value(read) == null ? "–" : this.format(value(read));
      return html("span", { class: colour }, `${name} `, html("b", {}, reading));
    });
    this.caption.replaceChildren(html("h2", {}, this.title + when), ...legend);
  }
}

