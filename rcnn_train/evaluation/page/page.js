// Renders the JSON that content.py builds. Names are only ever inserted as text nodes.
// A label is [x1, y1, x2, y2, class, state], and a detection is [x1, y1, x2, y2, class, outcome, percent].
const getElement = (id) => document.getElementById(id);
const content = JSON.parse(getElement("content").textContent);
const { classNames, errorTypes, scores } = content;
const CORRECT = 6, PAGE_SIZE = 12;
const MEANINGS = [
  "It covers an object of another class.",
  "It has the right class, but an IoU of 0.1 to 0.5.",
  "It has the wrong class, and an IoU of 0.1 to 0.5.",
  "A detection with a higher score already found the object.",
  "It covers no labelled object.",
  "No detection is on the object or near it.",
];
const SVG_TAGS = new Set(["svg", "image", "rect", "text", "title", "line", "polyline"]);

function createElement(tag, attributes = {}, ...children) {
  const namespace = SVG_TAGS.has(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function showInPages(name, items, renderItem) {
  const list = getElement(`${name}-list`), button = getElement(`${name}-more`);
  list.replaceChildren();
  button.onclick = () => {
    list.append(...items.slice(list.children.length, list.children.length + PAGE_SIZE).map(renderItem));
    button.hidden = list.children.length === items.length;
  };
  button.onclick();
}

function drawBox(svg, [x1, y1, x2, y2], classes, tooltip, tag, isTagBelow) {
  const size = { x: x1, y: y1, width: x2 - x1, height: y2 - y1, class: classes };
  svg.append(createElement("rect", size, createElement("title", {}, tooltip)));
  if (!tag) return;
  const view = svg.viewBox.baseVal, fontSize = +svg.getAttribute("font-size");
  const isRightAligned = x1 + 0.55 * fontSize * tag.length > view.x + view.width;
  const position = {
    x: isRightAligned ? view.x + view.width - 2 : x1 + 2,
    y: isTagBelow ? y2 - fontSize / 3 : y1 + fontSize,
    "text-anchor": isRightAligned ? "end" : "start",
  };
  svg.append(createElement("text", position, tag));
}

function drawRow(svg, row, isSelected) {
  const [label, type, percent] = row.slice(4), isLabel = percent === undefined;
  const name = isLabel ? classNames[label] : `${classNames[label]} ${(percent / 100).toFixed(2)}`;
  const text = type < CORRECT ? `${name}: ${errorTypes[type].title}` : name;
  const classes = `type-${type} ${isLabel ? "label" : ""} ${isSelected ? "" : "other"}`;
  drawBox(svg, row, classes, `${isLabel ? "Label" : "Detection"} ${text}`, isSelected && text, isLabel);
}

function createImageFigure(image, viewBox, fontFraction, caption) {
  const [width, height] = image.size, fontSize = fontFraction * Math.max(viewBox[2], viewBox[3]);
  const pixels = createElement("image", { href: image.source, width, height, preserveAspectRatio: "none" });
  const svg = createElement("svg", { viewBox: viewBox.join(" "), class: "image", "font-size": fontSize }, pixels);
  const text = createElement("figcaption", {}, createElement("b", {}, image.name), caption);
  const figure = createElement("figure", {}, svg, text);
  pixels.onerror = () => text.append(" (not embedded, and the original did not load)");
  svg.onclick = () => {
    svg.setAttribute("font-size", figure.classList.toggle("enlarged") ? fontSize / 2.5 : fontSize);
    figure.scrollIntoView({ block: "nearest" });
  };
  return { figure, svg };
}

function showWorstImages() {
  const [label, type, name] = ["class", "type", "name"].map((filter) => getElement(`${filter}-filter`).value);
  const isSelected = (row) => row[5] < CORRECT && (!label || row[4] === +label) && (!type || row[5] === +type);
  const entries = Object.values(content.images)
    .filter((image) => image.name.toLowerCase().includes(name.toLowerCase()))
    .map((image) => ({ image, errors: [...image.labels.filter(isSelected), ...image.detections.filter(isSelected)] }))
    .filter(({ errors }) => errors.length)
    .sort((a, b) => b.errors.length - a.errors.length);
  getElement("worst-count").textContent =
    `Listed: ${formatCount(entries.length, "image")}, of ${content.imagesWithErrors.toLocaleString("en")} with errors.`;
  showInPages("worst", entries, ({ image, errors }) => {
    const counts = errorTypes.map(({ title }, index) => [errors.filter((row) => row[5] === index).length, title]);
    const caption = counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ");
    const { figure, svg } = createImageFigure(image, [0, 0, ...image.size], 1 / 42, caption);
    if (getElement("show-correct").checked) {
      for (const row of [...image.labels, ...image.detections]) if (!isSelected(row)) drawRow(svg, row, false);
    }
    for (const row of errors) drawRow(svg, row, true);
    return figure;
  });
}

function renderLabelError({ image: index, box, labelled, detected, score }) {
  const image = content.images[index], [x1, y1, x2, y2] = box;
  const side = Math.max(2.2 * Math.max(x2 - x1, y2 - y1), Math.max(...image.size) / 6);
  const [width, height] = image.size.map((limit) => Math.min(side, limit));
  const getStart = (centre, extent, limit) => Math.max(0, Math.min(centre - extent / 2, limit - extent));
  const corner = [getStart((x1 + x2) / 2, width, image.size[0]), getStart((y1 + y2) / 2, height, image.size[1])];
  const state = labelled === null ? "No label" : `Labelled ${classNames[labelled]}`;
  const caption = `${state} at ${box.join(", ")}. The model finds ${classNames[detected]} (${score.toFixed(2)}).`;
  const { figure, svg } = createImageFigure(image, [...corner, width, height], 1 / 20, caption);
  svg.style.aspectRatio = 1;
  for (const row of image.labels) drawBox(svg, row, "type-7 label other", `Label ${classNames[row[4]]}`);
  drawBox(svg, box, labelled === null ? "type-4" : "type-0 label", caption, `${classNames[detected]}?`);
  return figure;
}

function renderClassChart(entry) {
  const toX = (score) => 22 + 210 * score, toY = (rate) => 126 - 120 * rate;
  const svg = createElement("svg", { viewBox: "0 0 240 142", class: "chart" });
  for (const tick of [0, 0.25, 0.5, 0.75, 1]) {
    svg.append(
      createElement("line", { x1: toX(0), x2: toX(1), y1: toY(tick), y2: toY(tick) }),
      createElement("text", { x: 10, y: toY(tick) + 3 }, tick),
      createElement("text", { x: toX(tick), y: 138 }, tick),
    );
  }
  for (const rate of ["precision", "recall", "f1"]) {
    const points = entry[rate].map((value, index) => `${toX((index + 1) / 100)},${toY(value)}`).join(" ");
    svg.append(createElement("polyline", { points, class: rate }));
  }
  let caption = `AP ${entry.ap.toFixed(3)}, AP50 ${entry.ap50.toFixed(3)}, ${formatCount(entry.boxes, "object")}.`;
  if (entry.threshold) {
    const x = toX(entry.threshold), getRate = (rate) => entry[rate][Math.round(100 * entry.threshold) - 1].toFixed(2);
    svg.append(createElement("line", { x1: x, x2: x, y1: toY(0), y2: toY(1), class: "threshold" }));
    caption += ` Score ${entry.threshold}: precision ${getRate("precision")}, recall ${getRate("recall")}.`;
  }
  const title = createElement("b", {}, classNames[entry.label]);
  return createElement("figure", {}, svg, createElement("figcaption", {}, title, caption));
}

function showSummary() {
  document.title = getElement("title").textContent = content.title;
  for (const key of ["ap", "ap50", "ap75", "ar"]) {
    const pair = [createElement("dt", {}, key.toUpperCase()), createElement("dd", {}, scores[key].toFixed(3))];
    getElement("scores").append(createElement("div", {}, ...pair));
  }
  const unknown = content.unknownClasses.join(", ");
  getElement("summary").textContent =
    `${formatCount(scores.images, "image")} and ${formatCount(scores.detections, "detection")}. ` +
    (unknown && `Not scored, because the model lacks them: ${unknown}.`);
  const maxCost = Math.max(...errorTypes.map(({ cost }) => cost)) || 1;
  for (const [index, { title, cost, count }] of errorTypes.entries()) {
    const bar = createElement("div", { class: `bar type-${index}`, style: `width: ${1 + (200 * cost) / maxCost}px` });
    const cells = [title, cost.toFixed(3), bar, count.toLocaleString("en"), MEANINGS[index]];
    getElement("cost-rows").append(createElement("tr", {}, ...cells.map((cell) => createElement("td", {}, cell))));
    getElement("type-filter").append(new Option(title, index));
  }
}

showSummary();
for (const [label, name] of classNames.entries()) getElement("class-filter").append(new Option(name, label));
document.querySelector("form").oninput = showWorstImages;
document.querySelector("form").onsubmit = (event) => event.preventDefault();
showWorstImages();
getElement("threshold-note").textContent =
  `A class in fewer than ${content.minImages} images gets no threshold of its own, and uses ${content.otherScore}.`;
getElement("score-option").textContent = content.scoreOption;
showInPages("class", content.classes.toSorted((a, b) => b.boxes - a.boxes), renderClassChart);
getElement("suspect-count").textContent =
  `Listed: ${content.labelErrors.length} of ${content.labelErrorCount.toLocaleString("en")}.`;
showInPages("suspect", content.labelErrors, renderLabelError);
