// Filters, search and drill-down. The page is complete without them, and no log text passes
// through here as markup.
"use strict";
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const controls = ["run", "source", "split", "from", "to", "search"].map(byId);
const [run, source, split, from, to, search] = controls;
const timelines = all(".timeline");
const examples = all(".example");
const leads = all(".finding[data-run]");
const texts = new Map(examples.map((example) => [example, plain(example.textContent)]));

function plain(text) {
  return text.toLowerCase().replace(/\s+/g, " ").trim();
}

function chosenSteps() {
  const low = from.value === "" ? -Infinity : Number(from.value);
  const high = to.value === "" ? Infinity : Number(to.value);
  return [Math.min(low, high), Math.max(low, high)];
}

// The steps at the two edges of a timeline's plots.
function edges(timeline) {
  const [low, high] = chosenSteps();
  const first = Math.max(low, Number(timeline.dataset.first));
  const last = Math.min(high, Number(timeline.dataset.last));
  return first === last ? [first - 0.5, last + 0.5] : [first, last];
}

function ticks(low, high) {
  const least = Math.max(1, (high - low) / 6);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((n) => n * power >= least);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function zoom(timeline) {
  const [low, high] = edges(timeline);
  const first = Number(timeline.dataset.first);
  const scale = 100 / (timeline.dataset.last - first);
  const left = (step) => `${(100 * (step - low)) / (high - low)}%`;
  for (const svg of all("svg", timeline)) {
    svg.setAttribute("viewBox", `${(low - first) * scale} 0 ${(high - low) * scale} 100`);
  }
  for (const mark of all("[data-step]", timeline)) {
    mark.hidden = mark.dataset.step < low || mark.dataset.step > high;
    mark.style.left = left(mark.dataset.step);
  }
  for (const axis of all(".x", timeline)) {
    axis.replaceChildren();
    for (const step of ticks(low, high)) {
      const label = axis.appendChild(document.createElement("span"));
      label.textContent = step;
      label.style.left = left(step);
    }
  }
}

function isChosen(example) {
  const [low, high] = chosenSteps();
  const own = example.dataset;
  const inSteps = own.step === "" || (own.step >= low && own.step <= high);
  const inSource = !source.value || own.source === source.value;
  const inSplit = !split.value || own.split === split.value;
  return own.run === run.value && inSource && inSplit && inSteps;
}

function update() {
  for (const timeline of timelines) {
    const [low, high] = edges(timeline);
    const own = timeline.dataset;
    timeline.open = own.run === run.value && own.source === source.value && low < high;
    timeline.hidden = !timeline.open;
    if (timeline.open) {
      [from.placeholder, to.placeholder] = [own.first, own.last];
      zoom(timeline);
    }
  }
  if (timelines.length) byId("no-timeline").hidden = timelines.some((timeline) => timeline.open);
  for (const lead of leads) lead.hidden = lead.dataset.run !== run.value;
  if (leads.length) byId("no-leads").hidden = leads.some((lead) => !lead.hidden);
  const words = plain(search.value).split(" ");
  for (const example of examples) {
    const hasWords = words.every((word) => texts.get(example).includes(word));
    example.hidden = !isChosen(example) || !hasWords;
  }
  const shown = examples.filter((example) => !example.hidden).length;
  byId("count").textContent = `${shown} of ${examples.length} groups shown`;
}

function reset() {
  source.value = split.value = from.value = to.value = search.value = "";
  update();
}

// Open an example, and lift the filters if they hide it.
function reveal(example) {
  if (example.hidden) {
    run.value = example.dataset.run;
    reset();
  }
  example.open = true;
  example.querySelector("summary").focus({ preventScroll: true });
  example.scrollIntoView();
}

function nearestExample(plot, x) {
  const [low, high] = edges(plot.closest(".timeline"));
  const box = plot.getBoundingClientRect();
  const step = low + ((x - box.left) / box.width) * (high - low);
  const distance = (example) => Math.abs(example.dataset.step - step);
  return examples.filter(isChosen).sort((a, b) => distance(a) - distance(b))[0];
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#example-']");
  const plot = event.target.closest(".timeline .plot");
  const example = link
    ? byId(link.hash.slice(1)).closest(".example")
    : plot && nearestExample(plot, event.clientX);
  if (!example) return;
  event.preventDefault();
  // A new entry in the history lets Back return to the finding or the curve.
  location.hash = example.querySelector(".siblings").id;
  reveal(example);
});
for (const control of controls) control.addEventListener("input", update);
byId("reset").addEventListener("click", reset);
byId("filters").hidden = byId("searching").hidden = false;
document.body.classList.add("scripted");
update();
