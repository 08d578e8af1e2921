// A card in software, which knows the formats only through rdma-core's header.
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <string.h>

// Builds the request that the header's own functions give, and returns its bytes. Rows are as REQUEST's.
int expected(const uint64_t* row, unsigned index, unsigned number, int signalled, uint8_t* out) {
  const int adds = row[0] == MLX5_OPCODE_ATOMIC_FA, size = (int)row[5], within = !adds && size <= 92;
  const int segments = within ? 2 + (4 + size + 15) / 16 : adds ? 4 : 3;
  struct mlx5_wqe_raddr_seg remote = {htobe64(row[1]), htobe32(row[2]), 0};
  struct mlx5_wqe_atomic_seg atomic = {htobe64(row[6]), 0};
  struct mlx5_wqe_inl_data_seg head = {htobe32(size | MLX5_INLINE_SEG)};
  memset(out, 0, 2 * MLX5_SEND_WQE_BB);
  mlx5dv_set_ctrl_seg((void*)out, index, row[0], 0, number, signalled ? MLX5_WQE_CTRL_CQ_UPDATE : 0, segments,
                      0, 0);
  memcpy(out + 16, &remote, sizeof remote);
  if (adds) memcpy(out + 32, &atomic, sizeof atomic);
  if (within) {
    memcpy(out + 32, &head, sizeof head);
    memcpy(out + 32 + sizeof head, (void*)row[3], size);
  } else {
    mlx5dv_set_data_seg((void*)(out + 16 * (segments - 1)), size, row[4], row[3]);
  }
  return 16 * segments;
}

// Carries out the requests up to the doorbell record. `state` counts blocks and completions.
void serve(const uint8_t* ring, unsigned blocks, const uint32_t* record, struct mlx5_cqe64* entries,
           unsigned count, uint32_t key, unsigned* state) {
  while ((state[0] & 0xffff) != be32toh(record[MLX5_SND_DBR])) {
    uint64_t words[16];
    uint8_t* request = (uint8_t*)words;
    for (int i = 0; i < 2; i++) memcpy(request + 64 * i, ring + 64 * ((state[0] + i) % blocks), 64);
    const struct mlx5_wqe_ctrl_seg* control = (void*)request;
    const struct mlx5_wqe_raddr_seg* remote = (void*)(request + 16);
    const uint32_t first = be32toh(control->opmod_idx_opcode), second = be32toh(control->qpn_ds);
    const int adds = (first & 0xff) == MLX5_OPCODE_ATOMIC_FA, allowed = be32toh(remote->rkey) == key;
    const struct mlx5_wqe_data_seg* data = (void*)(request + (adds ? 48 : 32));
    const uint32_t length = be32toh(data->byte_count), size = length & ~MLX5_INLINE_SEG;
    uint64_t* target = (void*)be64toh(remote->raddr);
    void* local = length & MLX5_INLINE_SEG ? request + 36 : (void*)be64toh(data->addr);
    if (allowed && adds) {
      memcpy(local, target, 8);
      *target += be64toh(((struct mlx5_wqe_atomic_seg*)(request + 32))->swap_add);
    } else if (allowed) {
      memcpy(target, local, size);
    }
    if (!allowed || control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE) {
      struct mlx5_cqe64* entry = memset(entries + state[1] % count, 0, sizeof *entry);
      entry->byte_cnt = htobe32(size), entry->wqe_counter = htobe16(first >> 8);
      entry->sop_drop_qpn = htobe32(first << 24 | second >> 8);
      if (!allowed) ((struct mlx5_err_cqe*)entry)->syndrome = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
      entry->op_own =
          (allowed ? MLX5_CQE_REQ : MLX5_CQE_REQ_ERR) << 4 | (state[1]++ / count & MLX5_CQE_OWNER_MASK);
    }
    state[0] += ((second & 0xff) + 3) / 4;
  }
}
