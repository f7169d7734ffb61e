// Draws each cluster, and gives whatever is cut off, overlaps, or is too small to read.
const [clusters, done] = arguments;
Promise.all([import("/dashboard/ring.js"), import("/dashboard/ranks.js")]).then(([ring, ranks]) => {
  const [svg, list, flaws] = [
    document.querySelector("#ring"),
    document.querySelector("#ranks"),
    [],
  ];
  for (const cluster of clusters) {
    ranks.listRanks(list, cluster);
    ring.drawRing(svg, cluster);
    const flaw = (...words) => flaws.push([cluster.ranks.length, ...words].join(" "));
    const box = (one) => one.getBoundingClientRect();
    const [frame, texts, discs] = [
      box(svg),
      ...["text", ".disc"].map((s) => [...svg.querySelectorAll(s)]),
    ];
    if (discs.length !== cluster.ranks.length) flaw("has", discs.length, "nodes");
    if (document.documentElement.scrollWidth > innerWidth) flaw("scrolls sideways");
    for (const one of [...texts, ...discs]) {
      const { left, right, top, bottom, height } = box(one);
      if (left < frame.left || right > frame.right || top < frame.top || bottom > frame.bottom)
        flaw("cuts off", one.textContent);
      if (height < 11) flaw("shrinks", one.textContent);
      for (const disc of discs.filter((disc) => disc.parentNode !== one.parentNode)) {
        const round = box(disc),
          radius = round.width / 2,
          x = round.left + radius,
          y = round.top + radius;
        const gap = discs.includes(one)
          ? Math.hypot((left + right) / 2 - x, (top + bottom) / 2 - y) - height / 2
          : Math.hypot(Math.max(left - x, x - right, 0), Math.max(top - y, y - bottom, 0));
        if (gap < radius) flaw("covers a node with", one.textContent);
      }
    }
  }
  done(flaws);
});
