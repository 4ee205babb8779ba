// The charts of lag and rate. The pointer or the arrow keys choose the moment that their legends give.

/** @import { Consumer } from "./consumers.js" */
/** @import { Sample } from "./history.js" */
import { h } from "./dom.js";
import { NONE, clock, compact, duration, number, rate } from "./format.js";
import { HISTORY_MS, samplesOf } from "./history.js";
import { card, muted } from "./widgets.js";

const SERIES = 5;
const SPANS_MS = [60_000, 120_000, 300_000, HISTORY_MS];
/** Samples that are further apart are not joined, since nothing is known of the time between. */
const GAP_MS = 20_000;

/** @typedef {{ name: string, colour: number, samples: Sample[] }} Series */

/** A round top for the axis, whose half is whole. @param {number} peak */
function roundedUp(peak) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(1, peak)));
  return ([2, 4, 6, 8].find((step) => step * magnitude >= peak) ?? 10) * magnitude;
}

/** @param {Consumer} consumer */
function prominence({ id }) {
  return samplesOf(id).reduce((peak, sample) => Math.max(peak, Number(sample.lag) + sample.rate), 0);
}

/** Gives the function that draws both charts. */
export function lagCharts() {
  /** The consumer that has each colour, which it keeps while it is shown. @type {(string | undefined)[]} */
  let colours = Array(SERIES).fill(undefined);
  /** @type {number | undefined} */
  let chosenAt;

  /** @param {Consumer[]} consumers @returns {Series[]} */
  function choose(consumers) {
    const known = consumers.filter(({ id }) => samplesOf(id).length > 0);
    const ranked = known.map((consumer) => ({ consumer, weight: prominence(consumer) }));
    const shown = ranked.sort((a, b) => b.weight - a.weight).slice(0, SERIES).map(({ consumer }) => consumer);
    colours = colours.map((id) => shown.find((consumer) => consumer.id === id)?.id);
    const series = shown.map(({ id, name, stream }) => {
      if (!colours.includes(id)) colours[colours.indexOf(undefined)] = id;
      const isAmbiguous = shown.some((other) => other.name === name && other.stream !== stream);
      return { name: isAmbiguous ? `${stream} / ${name}` : name, colour: colours.indexOf(id), samples: samplesOf(id) };
    });
    return series.sort((a, b) => a.colour - b.colour);
  }

  /**
   * @param {string} title @param {string} note @param {Series[]} series
   * @param {(sample: Sample) => number} valueOf @param {(sample: Sample) => string} textOf
   */
  function chart(title, note, series, valueOf, textOf) {
    const all = series.flatMap(({ samples }) => samples);
    const times = [...new Set(all.map(({ at }) => at))].sort((a, b) => a - b);
    const end = times[times.length - 1];
    const span = SPANS_MS.find((length) => length >= end - times[0]) ?? HISTORY_MS;
    const top = roundedUp(Math.max(...all.map(valueOf)));
    const at = chosenAt !== undefined && times.includes(chosenAt) ? chosenAt : end;
    const x = (/** @type {number} */ time) => (100 - ((end - time) / span) * 100).toFixed(2);

    /** @param {Sample[]} samples */
    const line = (samples) => samples.map((sample, index) => {
      const point = `${x(sample.at)} ${(100 - (valueOf(sample) / top) * 100).toFixed(2)}`;
      return index > 0 && sample.at - samples[index - 1].at < GAP_MS ? `L${point}` : `M${point}h0`;
    }).join("");

    /** @param {PointerEvent & { currentTarget: Element }} event */
    function onpointermove({ clientX, currentTarget }) {
      const { right, width } = currentTarget.getBoundingClientRect();
      const time = end - ((right - clientX) / width) * span;
      chosenAt = times.reduce((best, other) => (Math.abs(other - time) < Math.abs(best - time) ? other : best));
    }

    /** @param {KeyboardEvent} event */
    function onkeydown(event) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step || event.altKey) return;
      event.preventDefault();
      chosenAt = times[Math.max(0, times.indexOf(at) + step)];
    }

    const release = () => (chosenAt = undefined);
    const plot = {
      viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", tabindex: 0,
      "aria-label": `${title} over the last ${duration(span)}. The arrow keys choose the moment that the legend gives.`,
      onpointermove, onkeydown, onpointerleave: release, onblur: release,
    };
    return card(title, { note, buttons: at !== end && muted(clock(at)) },
      h("div.chart", {},
        h("div.y-axis", { "aria-hidden": true }, [top, top / 2, 0].map((value) => h("span", {}, compact(value)))),
        h("svg", plot,
          h("path.rules", { d: "M0 0H100M0 50H100M0 100H100" }),
          at !== end && h("path.moment", { d: `M${x(at)} 0V100` }),
          series.map(({ colour, samples }) => h(`path.line.series-${colour}`, { d: line(samples) }))),
        h("div.x-axis", { "aria-hidden": true },
          [`${duration(span)} ago`, duration(span / 2), "now"].map((label) => h("span", {}, label)))),
      h("ul.legend", {}, series.map(({ name, colour, samples }) => {
        const sample = samples.find((one) => one.at === at);
        return h(`li.series-${colour}`, {}, muted(name), " ", h("strong", {}, sample ? textOf(sample) : NONE));
      })));
  }

  return (/** @type {Consumer[]} */ consumers) => {
    const series = choose(consumers);
    const which = consumers.length > SERIES ? `, for the ${SERIES} busiest of ${number(consumers.length)}` : "";
    return series.length > 0 && h("div.pair", {},
      chart("Lag", `Unfinished records${which}`, series, ({ lag }) => Number(lag), ({ lag }) => number(lag)),
      chart("Rate", "Records finished a second", series, (sample) => sample.rate, (sample) => rate(sample.rate)));
  };
}
