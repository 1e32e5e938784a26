# The GPUs that `fit` and `size` know. A site adds or replaces GPUs under its own `gpus` key, in this form.
#
# memory_gib is the total that CUDA reports, which vLLM multiplies by --gpu-memory-utilization. memory_origin says
# where that figure comes from:
#   measured   read from public vLLM logs of that GPU
#   inferred   read from a log whose GPU was recognised by its size
#   datasheet  the nominal size, less the share that the driver keeps on the nearest measured GPU
# Every other figure is from NVIDIA's data sheets.
format: 1
gpus:
  l4:
    {memory_gib: 22.0, memory_origin: datasheet, compute_capability: 8.9, bandwidth_gb_s: 300, power_w: 72}
  rtx-4090:
    {memory_gib: 23.5, memory_origin: datasheet, compute_capability: 8.9, bandwidth_gb_s: 1008, power_w: 450,
     names: ["4090"]}
  rtx-5090:
    {memory_gib: 31.35, memory_origin: datasheet, compute_capability: 12.0, bandwidth_gb_s: 1792, power_w: 575,
     names: ["5090"]}
  l40s:
    {memory_gib: 44.42, memory_origin: measured, compute_capability: 8.9, bandwidth_gb_s: 864, power_w: 350}
  a100-80gb:
    {memory_gib: 79.2, memory_origin: datasheet, compute_capability: 8.0, nvlink_cards: 8, bandwidth_gb_s: 2039,
     power_w: 400, names: [A100, A100 80G, A100-SXM4-80GB, A100 80GB PCIe, A100 SXM]}
  h100-pcie:
    {memory_gib: 79.19, memory_origin: datasheet, compute_capability: 9.0, nvlink_cards: 2, bandwidth_gb_s: 2000,
     power_w: 350, names: [H100 80GB PCIe]}
  h100-sxm:
    {memory_gib: 79.19, memory_origin: measured, compute_capability: 9.0, nvlink_cards: 8, bandwidth_gb_s: 3350,
     power_w: 700, names: [H100, H100 80GB, H100 80GB HBM3, H100 SXM5, H100 SXM5 80GB]}
  h100-nvl:
    {memory_gib: 93.10, memory_origin: measured, compute_capability: 9.0, nvlink_cards: 2, bandwidth_gb_s: 3900,
     power_w: 400, names: [H100 NVL 94GB]}
  rtx-pro-6000:
    {memory_gib: 94.97, memory_origin: inferred, compute_capability: 12.0, bandwidth_gb_s: 1792, power_w: 600,
     names: [PRO 6000, RTX 6000 PRO, RTX PRO 6000 Blackwell, RTX PRO 6000 Blackwell Workstation,
             RTX PRO 6000 Blackwell Server, RTX PRO 6000 Blackwell Max-Q Workstation]}
  h200-nvl:
    {memory_gib: 139.81, memory_origin: datasheet, compute_capability: 9.0, nvlink_cards: 4, bandwidth_gb_s: 4800,
     power_w: 600}
  h200:
    {memory_gib: 139.81, memory_origin: measured, compute_capability: 9.0, nvlink_cards: 8, bandwidth_gb_s: 4800,
     power_w: 700, names: [H200 SXM, H200 141GB]}
  b200:
    {memory_gib: 178.35, memory_origin: inferred, compute_capability: 10.0, nvlink_cards: 8, bandwidth_gb_s: 7700,
     power_w: 1000}
  gb200:
    {memory_gib: 184.0, memory_origin: datasheet, compute_capability: 10.0, nvlink_cards: 72, bandwidth_gb_s: 8000,
     power_w: 1200}
  b300:
    {memory_gib: 267.69, memory_origin: inferred, compute_capability: 10.3, nvlink_cards: 8, bandwidth_gb_s: 7700,
     power_w: 1100, names: [B300 SXM6 AC]}
