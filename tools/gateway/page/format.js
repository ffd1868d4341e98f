// Numbers for people. What is not known is a dash.

const known = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");

export const count = known((value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 }),
);

export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = known((share) => `${count(share * 100)}%`);

export const bytes = known((value) => {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${count(value / 1024 ** power)} ${units[power]}`;
});

export const duration = known((seconds) => {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, "ms"];
  return `${count(seconds / size)} ${unit}`;
});
