// llama.cpp's logits at every position. Usage: llama_logits MODEL.gguf < token ids > fp32 logits

#include <cstdio>
#include <vector>

#include "llama.h"

int main(int, char** args) {
  std::vector<llama_token> tokens;
  for (llama_token token; std::scanf("%d", &token) == 1;) tokens.push_back(token);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(args[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = tokens.size(), params.n_threads = params.n_threads_batch = 2;
  llama_context* context = llama_init_from_model(model, params);
  llama_batch batch = llama_batch_init(tokens.size(), 0, 1);
  for (llama_token token : tokens) {
    const int i = batch.n_tokens++;
    batch.token[i] = token, batch.pos[i] = i, batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.logits[i] = true;
  }
  if (llama_decode(context, batch)) return 1;
  std::fwrite(llama_get_logits(context), 4 * llama_vocab_n_tokens(llama_model_get_vocab(model)), tokens.size(), stdout);
}
