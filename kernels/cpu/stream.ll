; Copies `bytes`, a multiple of 4, writing whole cache lines past the caches: those are then not read first.
; The atomic operation that ends each task orders these stores before it.

define internal void @stream(ptr %to, ptr %from, i64 %bytes) noinline #0 {
start:
  %address = ptrtoint ptr %to to i64
  %negated = sub i64 0, %address
  %head = and i64 %negated, 63
  %last = sub i64 %bytes, 64
  br label %next
next:
  %at = phi i64 [0, %start], [%after.word, %word], [%after.line, %line]
  %source = getelementptr i8, ptr %from, i64 %at
  %target = getelementptr i8, ptr %to, i64 %at
  %aligned = icmp sge i64 %at, %head
  %fits = icmp sle i64 %at, %last
  %whole = and i1 %aligned, %fits
  br i1 %whole, label %line, label %rest
line:
  %vector = load <16 x i32>, ptr %source, align 4
  store <16 x i32> %vector, ptr %target, align 64, !nontemporal !{i32 1}
  %after.line = add i64 %at, 64
  br label %next
rest:
  %more = icmp slt i64 %at, %bytes
  br i1 %more, label %word, label %return
word:
  %bits = load i32, ptr %source
  store i32 %bits, ptr %target
  %after.word = add i64 %at, 4
  br label %next
return:
  ret void
}
