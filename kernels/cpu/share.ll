; Shares one kernel's rows among whichever threads turn up, and returns when all of them are done.
;
; A task is one of `runs` runs of rows, and one of `spans` spans of columns. Runs hold equal numbers
; of edges if `offsets` is given, else of rows. A thread that comes late touches only `counters`.

declare i32 @gpuconv_yield()

define internal i64 @first_row(i64 %run, i64 %runs, i64 %rows, ptr %offsets) nounwind noinline {
start:
  %even_share = mul i64 %rows, %run
  %even = udiv i64 %even_share, %runs
  %past_end = icmp eq i64 %run, %runs
  %unweighted = icmp eq ptr %offsets, null
  %simple = or i1 %past_end, %unweighted
  br i1 %simple, label %evenly, label %by_edges
evenly:
  ret i64 %even
by_edges:
  %end = getelementptr i32, ptr %offsets, i64 %rows
  %edges32 = load i32, ptr %end
  %edges = sext i32 %edges32 to i64
  %share = mul i64 %edges, %run
  %target = udiv i64 %share, %runs
  br label %search
search:
  %low = phi i64 [0, %by_edges], [%next_low, %halve]
  %high = phi i64 [%rows, %by_edges], [%next_high, %halve]
  %open = icmp slt i64 %low, %high
  br i1 %open, label %halve, label %found
halve:
  %twice = add i64 %low, %high
  %middle = lshr i64 %twice, 1
  %address = getelementptr i32, ptr %offsets, i64 %middle
  %offset32 = load i32, ptr %address
  %offset = sext i32 %offset32 to i64
  %before = icmp slt i64 %offset, %target
  %after_middle = add i64 %middle, 1
  %next_low = select i1 %before, i64 %after_middle, i64 %low
  %next_high = select i1 %before, i64 %high, i64 %middle
  br label %search
found:
  ret i64 %low
}

define internal void @share(ptr %kernel, ptr %arguments, ptr %counters, ptr %offsets,
                            i64 %rows, i64 %runs, i64 %columns, i64 %spans, i64 %worker) nounwind noinline {
start:
  %tasks = mul i64 %runs, %spans
  %finished = getelementptr i64, ptr %counters, i64 1
  br label %claim
claim:
  %task = atomicrmw add ptr %counters, i64 1 monotonic
  %claimed = icmp slt i64 %task, %tasks
  br i1 %claimed, label %work, label %wait
work:
  %run = udiv i64 %task, %spans
  %next_run = add i64 %run, 1
  %row = call i64 @first_row(i64 %run, i64 %runs, i64 %rows, ptr %offsets)
  %row_end = call i64 @first_row(i64 %next_run, i64 %runs, i64 %rows, ptr %offsets)
  %span = urem i64 %task, %spans
  %span_width = udiv i64 %columns, %spans
  %column = mul i64 %span, %span_width
  %column_end = add i64 %column, %span_width
  call void %kernel(ptr %arguments, i64 %row, i64 %row_end, i64 %column, i64 %column_end, i64 %run, i64 %worker)
  %earlier = atomicrmw add ptr %finished, i64 1 acq_rel
  br label %claim
wait:
  %done = load atomic i64, ptr %finished acquire, align 8
  %all_done = icmp eq i64 %done, %tasks
  br i1 %all_done, label %return, label %yield
yield:
  %ignored = call i32 @gpuconv_yield()
  br label %wait
return:
  ret void
}
